//! A choice is written `{kind: NAME, ...its settings}`, or as the bare name.
//!
//! An open choice is a [`Choice`] that is looked up in a [`Registry`]. A closed one is an ordinary enum with struct
//! variants, in a field marked `#[serde(with = "choice")]`.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use schemars::JsonSchema;
use serde::de::{DeserializeOwned, Error as _};
use serde::ser::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value, json};

pub use super::schema::Kinds;
use super::schema::{choice_of, schema_of, written_schema};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub struct Choice {
    pub kind: String,
    pub settings: Map<String, Value>,
}

// Its registry knows the rest.
written_schema!(Choice, {});

impl Choice {
    pub fn bare(kind: &str) -> Self {
        Self { kind: kind.to_owned(), settings: Map::new() }
    }
}

impl TryFrom<Value> for Choice {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            Value::String(kind) => Ok(Self::bare(&kind)),
            Value::Object(mut settings) => match settings.shift_remove("kind") {
                Some(Value::String(kind)) => Ok(Self { kind, settings }),
                _ => Err("it needs a `kind`, as in {kind: NAME, ...}"),
            },
            _ => Err("expected a name, or {kind: NAME, ...}"),
        }
    }
}

impl From<Choice> for Value {
    fn from(Choice { kind, settings }: Choice) -> Self {
        if settings.is_empty() {
            return kind.into();
        }
        Self::Object([("kind".to_owned(), kind.into())].into_iter().chain(settings).collect())
    }
}

pub fn deserialize<'de, D: Deserializer<'de>, T: DeserializeOwned>(deserializer: D) -> Result<T, D::Error> {
    let Some(Choice { kind, settings }) = Option::deserialize(deserializer)? else {
        return T::deserialize(Value::Null).map_err(|_| D::Error::custom("expected a name, or {kind: NAME, ...}"));
    };
    super::parse(json!({ &kind: settings })).map_err(|error| {
        // The user wrote no key with the kind's name, so it has no place in the path.
        D::Error::custom(error.to_string().replacen(&format!("`{kind}."), "`", 1).replacen(
            &format!("`{kind}`: "),
            "",
            1,
        ))
    })
}

pub fn serialize<S: Serializer, T: Serialize>(value: &T, serializer: S) -> Result<S::Ok, S::Error> {
    let variant: Option<BTreeMap<String, Map<String, Value>>> =
        serde_json::to_value(value).and_then(serde_json::from_value).map_err(S::Error::custom)?;
    // A setting with no value is left out, so that a kind without any is written as its bare name.
    let variant = variant.map(|mut variant| {
        variant.values_mut().for_each(|settings| settings.retain(|_, value| !value.is_null()));
        variant
    });
    let choice = variant.and_then(|mut variant| variant.pop_first()).map(|(kind, settings)| Choice { kind, settings });
    choice.serialize(serializer)
}

fn settings_of(settings: &impl Serialize) -> Result<Map<String, Value>> {
    let mut settings: Map<String, Value> = serde_json::from_value(serde_json::to_value(settings)?)?;
    settings.retain(|_, value| !value.is_null());
    Ok(settings)
}

type Schema = fn() -> Value;
type Build<T> = Box<dyn Fn(&mut Choice) -> Result<Box<T>>>;

/// The kinds that an open choice may name.
pub struct Registry<T: ?Sized> {
    /// Each with the schema of its settings.
    kinds: BTreeMap<&'static str, (Build<T>, Schema)>,
}

impl<T: ?Sized + 'static> Registry<T> {
    pub fn empty() -> Self {
        Self { kinds: BTreeMap::new() }
    }

    /// Adds a kind whose settings are an `S`.
    pub fn with<S: DeserializeOwned + Serialize + JsonSchema + 'static>(
        self,
        kind: &'static str,
        build: fn(S) -> Box<T>,
    ) -> Self {
        let mut registry = self.with_any(kind, build);
        registry.kinds.entry(kind).and_modify(|(_, schema)| *schema = schema_of::<S>);
        registry
    }

    /// The schema of a choice among its kinds, which all take the settings `C` too.
    pub fn schema<C: JsonSchema>(&self) -> Value {
        choice_of(self.kinds.iter().map(|(name, (_, schema))| {
            let mut form = schema();
            schema_of::<C>()["properties"]
                .as_object()
                .into_iter()
                .flatten()
                .for_each(|(key, common)| form["properties"][key] = common.clone());
            (*name, form)
        }))
    }

    /// As [`Self::with`], for settings that have no schema.
    pub fn with_any<S: DeserializeOwned + Serialize + 'static>(
        mut self,
        kind: &'static str,
        build: fn(S) -> Box<T>,
    ) -> Self {
        let build = move |choice: &mut Choice| {
            let settings: S = super::parse(Value::Object(choice.settings.clone()))?;
            choice.settings = settings_of(&settings)?;
            Ok(build(settings))
        };
        self.kinds.insert(kind, (Box::new(build), || json!({"type": "object"})));
        self
    }

    /// As [`Self::build`], for a choice whose kinds all take the settings `C` too. Those have the names `keys`.
    pub fn build_with<C: DeserializeOwned + Serialize>(
        &self,
        choice: &mut Choice,
        keys: &[&str],
    ) -> Result<(Box<T>, C)> {
        let given = keys.iter().filter_map(|key| choice.settings.shift_remove_entry(*key));
        let common: C = super::parse(Value::Object(given.collect()))?;
        let built = self.build(choice).map_err(|error| match error.to_string().contains("unknown key") {
            true => anyhow!("{error}; every kind also takes: {}", keys.join(", ")),
            false => error,
        })?;
        choice.settings.extend(settings_of(&common)?);
        Ok((built, common))
    }

    /// Builds what `choice` names, and fills in the settings that it left out.
    pub fn build(&self, choice: &mut Choice) -> Result<Box<T>> {
        match self.kinds.get(choice.kind.as_str()) {
            Some((build, _)) => build(choice),
            None => Err(anyhow!(super::unknown("kind", &choice.kind, &self.kinds.keys().collect::<Vec<_>>()))),
        }
    }
}
