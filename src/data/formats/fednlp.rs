//! FedNLP's HDF5 files. In a data file, each example is a dataset named by its index, and a partition file lists indices.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use hdf5_pure::{Dataset, File};
use serde::Deserialize;
use serde_json::Value;

use super::hdf5::{admit, open};
use crate::data::files::Budget;
use crate::data::splits::SPLIT;
use crate::data::table::CLIENT;
use crate::data::{Cell, DataSettings, Line, Remarks, Row, Split, Table};
use crate::settings::unknown;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Attributes {
    task_type: String,
    label_vocab: BTreeMap<String, i64>,
    train_index_list: Vec<usize>,
    test_index_list: Vec<usize>,
}

/// By index: the example's split and its client.
type Places = HashMap<usize, (Split, String)>;

pub fn read(
    file: &File,
    attributes: &Dataset,
    settings: &DataSettings,
    budget: &mut Budget,
    remarks: &mut Remarks,
) -> Result<Table> {
    let attributes: Attributes =
        serde_json::from_str(&attributes.read_string()?.concat()).context("its `attributes`")?;
    let groups: &[(&str, &str)] = match &*attributes.task_type {
        "seq_tagging" => &[("X", "tokens"), ("Y", "tags")],
        "span_extraction" => &[("context_X", "context"), ("question_X", "question"), ("Y_answer", "answers")],
        _ if file.group("Y").is_err() => &[("X", "text")],
        _ if attributes.label_vocab.is_empty() => &[("X", "prompt"), ("Y", "response")],
        _ => &[("X", "text"), ("Y", "label")],
    };
    let mut examples = BTreeMap::<usize, Vec<Cell>>::new();
    for (column, (group, _)) in groups.iter().enumerate() {
        for (name, dataset) in file.group(group).with_context(|| format!("it has no `{group}`"))?.iter_datasets()? {
            let mut add = || {
                let cells = examples.entry(name.parse()?).or_insert_with(|| vec![Cell::Absent; groups.len()]);
                cells[column] = match admit(&dataset, budget)?[..] {
                    [] => dataset.read_string()?.concat().into(),
                    [0] => Value::Array(Vec::new()).into(),
                    _ => Value::from(dataset.read_string()?).into(),
                };
                anyhow::Ok(())
            };
            add().with_context(|| format!("{group}/{name}"))?;
        }
    }
    let listed = [(Split::Train, &attributes.train_index_list), (Split::Test, &attributes.test_index_list)];
    let mut places: Places = match &settings.fednlp_partition {
        Some((path, method)) => {
            partition(path, method).with_context(|| format!("its partition in {}", path.display()))?
        }
        None => listed
            .iter()
            .flat_map(|(split, indices)| indices.iter().map(|&index| (index, (*split, String::new()))))
            .collect(),
    };
    if let Some(index) = places.keys().filter(|index| !examples.contains_key(index)).min() {
        bail!("it has no example {index}, which is listed for a split or a client; the files do not belong together");
    }
    let (is_placed, mut table) = (!places.is_empty(), Table::new(groups.iter().map(|(_, column)| *column), Vec::new()));
    table.columns.extend([SPLIT, CLIENT].map(String::from).into_iter().filter(|_| is_placed));
    for (index, mut cells) in examples {
        let (line, place) = (Line::of_row(index + 1), places.remove(&index));
        if is_placed && place.is_none() {
            remarks.add("rows left out for being listed for no split or client", line);
            continue;
        }
        cells.extend(place.into_iter().flat_map(|(split, client)| [split.name().into(), client.into()]));
        table.rows.push(Row { line, cells });
    }
    let mut classes = Vec::from_iter(attributes.label_vocab);
    classes.sort_by_key(|(_, number)| *number);
    if let (Some((_, column)), [_, ..]) = (groups.get(1), &classes[..]) {
        table.about.classes.insert((*column).to_owned(), classes.into_iter().map(|(name, _)| name).collect());
    }
    table.about.has_clients = settings.fednlp_partition.is_some();
    Ok(table)
}

fn partition(path: &Path, method: &str) -> Result<Places> {
    let bytes = std::fs::read(path).context("cannot read it")?;
    let (mut budget, file, mut places) = (Budget::new(bytes.len()), open(bytes)?, Places::new());
    let methods = file.root().groups()?;
    ensure!(methods.iter().any(|known| known == method), "`partition.method`: {}", unknown("method", method, &methods));
    for (client, group) in
        file.group(&format!("{method}/partition_data")).context("it has no `partition_data`")?.iter_groups()?
    {
        for split in [Split::Train, Split::Test] {
            let list =
                group.dataset(split.name()).with_context(|| format!("client {client} has no `{}`", split.name()))?;
            let indices = if admit(&list, &mut budget)? == [0] { Vec::new() } else { list.read_f64()? };
            if indices.is_empty() && split == Split::Train {
                log::warn!("partition: client {client} has no training examples, and is left out");
            }
            for index in indices {
                ensure!(index >= 0.0 && index.fract() == 0.0, "client {client} has the index {index}");
                // Clients may share test examples, since the server scores their union.
                if let Some((_, other)) = places
                    .insert(index as usize, (split, client.clone()))
                    .filter(|(own, _)| [*own, split] != [Split::Test; 2])
                {
                    bail!("example {index} is given twice, to clients {other} and {client}");
                }
            }
        }
    }
    Ok(places)
}
