//! File formats to rows, and partitions. Knows nothing of models.

mod augmentation;
mod cell;
mod classes;
pub mod dialogue;
mod field;
mod files;
mod formats;
mod inputs;
mod line;
mod partition;
mod picture;
mod pictures;
mod remarks;
mod scene;
mod settings;
mod splits;
mod table;

pub use augmentation::{Augmentation, augment};
pub use cell::{Cell, Values};
pub use classes::{Classes, Label, Labeller};
pub use field::{Field, Filled};
pub use files::hub;
pub use formats::{Format, files_of, read_table, yolo};
pub use inputs::Inputs;
pub use line::Line;
pub use partition::{Holdings, Partition};
pub use picture::{Framing, Picture};
pub use remarks::Remarks;
pub use scene::{Bounds, Object, Scene, compose};
pub use settings::{DataSettings, HeldOut, Name, Texts};
pub use splits::{NO_SPLIT, Numbered, Origin, Provenance, Split, Splits};
pub use table::{Row, Table};
