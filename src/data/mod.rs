//! File formats to rows, and partitions. Knows nothing of models.

mod augmentation;
mod classes;
pub mod dialogue;
mod field;
mod formats;
mod line;
mod partition;
mod remarks;
mod settings;
mod splits;
mod table;

pub use augmentation::{Augmentation, augment};
pub use classes::{Classes, Label, Labeller};
pub use field::{Field, Filled};
pub use formats::{Format, Images, Rows, files_of, read_table};
pub use line::Line;
pub use partition::{Holdings, Partition};
pub use remarks::Remarks;
pub use settings::{DataSettings, HeldOut, Name, Texts};
pub use splits::{Numbered, Origin, Provenance, Split, Splits};
pub use table::{Row, Table};
