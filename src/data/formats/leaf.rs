//! LEAF's JSON (Caldas et al., 2018): each user's inputs `x` and labels `y`. The columns are `client`, `label`, and `text` or `x`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::data::table::CLIENT;
use crate::data::{Cell, Table};

#[derive(Deserialize)]
struct Leaf<'a> {
    #[serde(borrow)]
    user_data: BTreeMap<String, &'a RawValue>,
}

#[derive(Deserialize)]
struct User<'a> {
    #[serde(borrow)]
    x: Vec<&'a RawValue>,
    y: Vec<Value>,
}

/// `None` for any other JSON.
pub fn parse(text: &str) -> Option<Result<Table>> {
    let is_likely = text.trim_start().starts_with('{') && text.contains("\"users\"");
    is_likely.then(|| serde_json::from_str::<Leaf>(text).ok()).flatten().map(table_of)
}

fn table_of(leaf: Leaf) -> Result<Table> {
    let mut rows = Vec::new();
    for (name, user) in leaf.user_data {
        let mut add = || {
            let User { x, y } = serde_json::from_str(user.get())?;
            ensure!(x.len() == y.len(), "{} of `x` have {} of `y`", x.len(), y.len());
            x.into_iter()
                .zip(y)
                .try_for_each(|(x, y)| input(x).map(|x| rows.push(vec![name.as_str().into(), label(y), x])))
        };
        add().with_context(|| format!("the user {name}"))?;
    }
    let is_text = rows.first().is_some_and(|cells| cells[2].as_str().is_some());
    let mut table = Table::numbered([CLIENT, "label", if is_text { "text" } else { "x" }], rows);
    table.about.has_clients = true;
    Ok(table)
}

fn input(x: &RawValue) -> Result<Cell> {
    if let Ok(numbers) = serde_json::from_str::<Vec<f32>>(x.get()) {
        return Ok(Cell::numbers([numbers.len(), 1, 1], numbers));
    }
    Ok(match serde_json::from_str(x.get())? {
        // Sentiment140 has an id, a date, a query, the user, and then the text.
        Value::Array(mut fields) if fields.len() == 5 && fields.iter().all(Value::is_string) => fields.remove(4).into(),
        other => other.into(),
    })
}

/// In Shakespeare it is the next character, and a blank one is no missing label.
fn label(y: Value) -> Cell {
    match y.as_str() {
        Some(" ") => "space".into(),
        Some("\n") => "line break".into(),
        _ => y.into(),
    }
}
