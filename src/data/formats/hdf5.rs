//! HDF5 as TensorFlow Federated lays it out: `examples/CLIENT/COLUMN`, with a first dimension for the rows.

use anyhow::{Context, Result, bail, ensure};
use hdf5_pure::{DType, Dataset, File, Group};

use super::fednlp;
use crate::data::files::Budget;
use crate::data::picture::channels_first;
use crate::data::table::CLIENT;
use crate::data::{Cell, DataSettings, Remarks, Table};

pub fn parse(bytes: Vec<u8>, settings: &DataSettings, remarks: &mut Remarks) -> Result<Table> {
    let (mut budget, file) = (Budget::new(bytes.len()), open(bytes)?);
    match (file.group("examples"), file.dataset("attributes")) {
        (Ok(clients), _) => by_client(&clients, &mut budget),
        (_, Ok(attributes)) => fednlp::read(&file, &attributes, settings, &mut budget, remarks),
        _ => bail!(
            "it has neither TensorFlow Federated's `examples` nor FedNLP's `attributes`; a FedNLP partition goes in `partition.file`"
        ),
    }
}

pub fn open(bytes: Vec<u8>) -> Result<File> {
    File::from_bytes(bytes).context("it is not a whole HDF5 file; fetch it again")
}

/// Its shape, once it is known to fit.
pub fn admit(dataset: &Dataset, budget: &mut Budget) -> Result<Vec<usize>> {
    let shape = Vec::from_iter(dataset.shape()?.into_iter().map(|size| size as usize));
    budget
        .spend(shape.iter().fold(dataset.element_size()? as usize, |bytes, size| bytes.saturating_mul(*size)))
        .map(|()| shape)
}

fn by_client(clients: &Group, budget: &mut Budget) -> Result<Table> {
    let (mut whole, mut clients) = (Table::default(), Vec::from_iter(clients.iter_groups()?));
    clients.sort_by(|a, b| natord::compare(&a.0, &b.0));
    for (client, group) in clients {
        let mut table = Table::default();
        for (name, dataset) in group.iter_datasets()? {
            let mut cells =
                cells_of(&dataset, budget).with_context(|| format!("examples/{client}/{name}"))?.into_iter();
            if table.columns.is_empty() {
                table = Table::numbered([CLIENT], (0..cells.len()).map(|_| vec![client.as_str().into()]));
            }
            ensure!(cells.len() == table.rows.len(), "the columns of examples/{client} differ in length");
            table.add_column(&name, |_| cells.next().unwrap_or_default());
        }
        table.rows.iter_mut().for_each(|row| row.line.number += whole.rows.len());
        whole.append(table)?;
    }
    whole.about.has_clients = true;
    Ok(whole)
}

fn cells_of(dataset: &Dataset, budget: &mut Budget) -> Result<Vec<Cell>> {
    let (sizes, kind) = (admit(dataset, budget)?, dataset.dtype()?);
    let shape = match sizes[..] {
        [0, ..] => return Ok(Vec::new()),
        [_] if matches!(kind, DType::String | DType::VariableLengthString) => {
            return Ok(dataset.read_string()?.into_iter().map(Cell::from).collect());
        }
        [_] => return Ok(dataset.read_f64()?.iter().map(|number| number.to_string().into()).collect()),
        [_, count @ (1..)] => [count, 1, 1],
        [_, height @ (1..), width @ (1..)] => [1, height, width],
        [_, height @ (1..), width @ (1..), channels @ (1..)] => [channels, height, width],
        _ => bail!(
            "its shape is {sizes:?}; expected rows of one value, of a vector, or of an image with its channels last"
        ),
    };
    let each = shape.iter().product();
    Ok(match kind {
        DType::U8 if sizes.len() > 2 => {
            dataset.read_u8()?.chunks(each).map(|own| Cell::pixels(shape, channels_first(own, shape[0]))).collect()
        }
        _ => dataset.read_f32()?.chunks(each).map(|own| Cell::numbers(shape, channels_first(own, shape[0]))).collect(),
    })
}
