//! What a row holds in one column.

use compact_str::CompactString;
use serde_json::Value;

use super::Picture;

/// It is small, since a numeric table has many millions.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Cell {
    /// The row lacks the column.
    #[default]
    Absent,
    /// Numbers and truth values too. A null is empty.
    Text(CompactString),
    /// A list or an object.
    Nested(Box<Value>),
    Array(Box<Array>),
    Picture(Box<Picture>),
}

/// An image, or numbers that belong together.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    /// Channels, height and width, which is also the order of the values. In a plain vector, each is a channel.
    pub shape: [usize; 3],
    pub values: Values,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    Bytes(Vec<u8>),
    Numbers(Vec<f32>),
    /// To be decoded each time that it is needed.
    Picture(Box<Picture>),
}

impl Cell {
    pub fn pixels(shape: [usize; 3], bytes: Vec<u8>) -> Self {
        Self::Array(Box::new(Array { shape, values: Values::Bytes(bytes) }))
    }

    pub fn numbers(shape: [usize; 3], numbers: Vec<f32>) -> Self {
        Self::Array(Box::new(Array { shape, values: Values::Numbers(numbers) }))
    }

    pub fn as_str(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn nested(&self) -> Option<&Value> {
        if let Self::Nested(value) = self { Some(value) } else { None }
    }
}

impl From<&str> for Cell {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<String> for Cell {
    fn from(text: String) -> Self {
        Self::Text(text.into())
    }
}

impl From<Value> for Cell {
    fn from(value: Value) -> Self {
        match value {
            Value::String(text) => text.into(),
            Value::Null => "".into(),
            Value::Number(_) | Value::Bool(_) => value.to_string().into(),
            Value::Array(_) | Value::Object(_) => Self::Nested(Box::new(value)),
        }
    }
}
