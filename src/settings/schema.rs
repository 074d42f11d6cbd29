//! JSON Schemas of the forms that serde's own attributes do not describe. Each has a `title` that names it to a reader.

use std::borrow::Cow;
use std::marker::PhantomData;

use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

/// Gives a type a schema that is written out.
macro_rules! written_schema {
    ($name:ty, $($schema:tt)+) => {
        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($($schema)+)
            }
        }
    };
}
pub(crate) use written_schema;

pub const PERCENTAGE: &str = r"^\s*[0-9.eE+-]+\s*%\s*$";

/// With all that it refers to written in place.
pub fn schema_of<T: JsonSchema>() -> Value {
    let generator = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true).into_generator();
    generator.into_root_schema_for::<T>().to_value()
}

/// Of a choice among these kinds, each with the schema of its settings.
pub fn choice_of<'a>(kinds: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    let (mut names, mut forms) = (Vec::new(), Vec::new());
    for (name, mut form) in kinds {
        let mut required = vec![json!("kind")];
        required.extend(form["required"].as_array().cloned().unwrap_or_default());
        names.extend((required.len() == 1).then_some(name));
        let mut properties = Map::from_iter([("kind".to_owned(), json!({"const": name}))]);
        properties.extend(form["properties"].as_object().cloned().unwrap_or_default());
        (form["properties"], form["required"], form["title"]) = (properties.into(), required.into(), name.into());
        form.as_object_mut().map(|form| form.shift_remove("$schema"));
        forms.push(form);
    }
    json!({"title": "a choice", "anyOf": Vec::from_iter([json!({"enum": names})].into_iter().chain(forms))})
}

/// The schema of a closed choice, whose kinds are the variants of `T`.
pub struct Kinds<T>(PhantomData<T>);

impl<T: JsonSchema> JsonSchema for Kinds<T> {
    fn schema_name() -> Cow<'static, str> {
        format!("Kinds of {}", T::schema_name()).into()
    }

    fn schema_id() -> Cow<'static, str> {
        format!("Kinds of {}", T::schema_id()).into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let variants = schema_of::<T>();
        let kinds = variants["oneOf"].as_array().into_iter().flatten().filter_map(|variant| {
            let (name, form) = variant["properties"].as_object()?.iter().next()?;
            let mut form = form.clone();
            variant.get("description").inspect(|own| form["description"] = (*own).clone());
            Some((&**name, form))
        });
        choice_of(kinds).try_into().expect("it is an object")
    }
}
