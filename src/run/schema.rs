//! The JSON Schema of an experiment, and the reference page that is made of it.

use std::fmt::Write;

use serde_json::{Value, json};

use super::{Experiment, Registries};
use crate::federation::stages::{aggregators, attacks};
use crate::settings::schema::schema_of;

pub fn of(Registries { tasks, methods }: &Registries) -> Value {
    let mut schema = schema_of::<Experiment>();
    let open = [
        ("task", tasks.schema::<()>()),
        ("algorithm", methods.algorithms.schema::<()>()),
        ("aggregator", methods.aggregators.schema::<aggregators::Common>()),
        ("attack", methods.attacks.schema::<attacks::Common>()),
    ];
    for (key, choice) in open {
        ["title", "anyOf"].iter().for_each(|part| schema["properties"][key][part] = choice[part].clone());
    }
    tidy(&mut schema);
    // A partition with no kind is iid.
    let kinds = schema["properties"]["partition"]["anyOf"].as_array_mut().into_iter().flatten();
    kinds.filter(|form| form["title"] == "iid").for_each(|form| form["required"] = json!([]));
    schema
}

/// Any key that is not required may be left without a value, and an optional one is then no different from the others.
fn tidy(schema: &mut Value) {
    let required = schema["required"].as_array().cloned().unwrap_or_default();
    for (key, own) in schema
        .get_mut("properties")
        .and_then(Value::as_object_mut)
        .into_iter()
        .flatten()
        .filter(|(key, _)| *key != "kind")
    {
        let Some(entries) = own.as_object_mut() else { continue };
        if let Some([inner, _]) = entries
            .get("anyOf")
            .and_then(Value::as_array)
            .filter(|forms| forms[forms.len() - 1]["type"] == "null")
            .map(|forms| forms.to_vec())
            .as_deref()
        {
            entries.shift_remove("anyOf");
            inner
                .as_object()
                .into_iter()
                .flatten()
                .for_each(|(part, value)| _ = entries.entry(part).or_insert(value.clone()));
        }
        entries
            .retain(|part, value| part != "format" && !(part == "default" && (value.is_null() || value.is_object())));
        tidy(own);
        if required.contains(&json!(key)) {
            continue;
        }
        if let Some(name) = own["type"].as_str().map(String::from) {
            own["type"] = json!([name]);
        }
        for (part, null) in [
            ("type", json!("null")),
            ("enum", Value::Null),
            ("anyOf", json!({"type": "null"})),
            ("oneOf", json!({"type": "null"})),
        ] {
            own.get_mut(part)
                .and_then(Value::as_array_mut)
                .filter(|forms| !forms.contains(&null))
                .into_iter()
                .for_each(|forms| forms.push(null.clone()));
        }
    }
    schema.get_mut("anyOf").and_then(Value::as_array_mut).into_iter().flatten().for_each(tidy);
    schema.get_mut("items").into_iter().filter(|items| items.is_object()).for_each(tidy);
}

/// Every key, in Markdown.
pub fn reference(schema: &Value) -> String {
    let mut page = "# Reference of keys\n\nThis page and [`experiment.schema.json`](experiment.schema.json) are made from the types, by \
        `FEDMPI_UPDATE=1 cargo test --release schema::`.\nA key with no default is optional unless it is marked.\n"
        .to_owned();
    describe(&mut page, "", schema);
    page
}

/// A table of an object's keys or of a choice's kinds, and then those of what is under them.
fn describe(page: &mut String, path: &str, schema: &Value) {
    let kinds = Vec::from_iter(
        schema["anyOf"].as_array().into_iter().flatten().filter(|form| form["properties"]["kind"].is_object()),
    );
    let forms = if kinds.is_empty() { vec![schema.get("items").unwrap_or(schema)] } else { kinds.clone() };
    let keys_of = |form: &Value| {
        Vec::from_iter(form["properties"].as_object().cloned().into_iter().flatten().filter(|(key, _)| key != "kind"))
    };
    if kinds.is_empty() && keys_of(forms[0]).is_empty() {
        return;
    }
    let heading = if path.is_empty() { "The top level".to_owned() } else { format!("`{path}`") };
    _ = write!(page, "\n## {heading}\n\n| Key | Takes | Default | Meaning |\n|---|---|---|---|\n");
    let meaning = |schema: &Value| schema["description"].as_str().unwrap_or_default().replace('\n', " ");
    for form in &forms {
        if let Some(kind) = form["properties"]["kind"]["const"].as_str() {
            _ = writeln!(page, "| **`kind: {kind}`** | | | {} |", meaning(form));
        }
        for (key, own) in keys_of(form) {
            let is_required = form["required"].as_array().is_some_and(|keys| keys.contains(&json!(key)));
            let default =
                own.get("default").map(|value| format!("`{}`", value.as_str().map_or(value.to_string(), String::from)));
            let default = default.unwrap_or(if is_required { "required" } else { "" }.to_owned());
            _ = writeln!(page, "| `{key}` | {} | {default} | {} |", takes(&own), meaning(&own));
        }
    }
    for (key, own) in forms.into_iter().flat_map(keys_of) {
        describe(page, format!("{path}.{key}").trim_start_matches('.'), &own);
    }
}

fn takes(schema: &Value) -> String {
    let listed = |form: &Value| {
        Vec::from_iter(
            form["enum"]
                .as_array()
                .into_iter()
                .flatten()
                .chain(form.get("const"))
                .filter_map(Value::as_str)
                .map(|name| format!("`{name}`")),
        )
    };
    let names =
        Vec::from_iter([schema].into_iter().chain(schema["oneOf"].as_array().into_iter().flatten()).flat_map(listed));
    let kind = schema["type"].as_str().or(schema["type"][0].as_str());
    match (schema["title"].as_str(), kind) {
        (Some(title), _) => title.to_owned(),
        _ if !names.is_empty() => names.join(", "),
        (_, Some("integer")) => format!("a whole number from {}", schema["minimum"].as_u64().unwrap_or(0)),
        (_, Some("array")) => format!("a list, each {}", takes(&schema["items"])),
        (_, Some("boolean")) => "`true`, `false`".to_owned(),
        (_, Some("number")) => "a number".to_owned(),
        (_, Some("string")) => "text".to_owned(),
        _ => "keys".to_owned(),
    }
}
