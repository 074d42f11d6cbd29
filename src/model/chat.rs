//! Chat templates, rendered as transformers renders them.

use anyhow::{Result, anyhow};
use minijinja::value::{Kwargs, Serde};
use minijinja::{Environment, Error, ErrorKind};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use serde_json::{Map, Value};

const NAME: &str = "the chat template";

/// Today, to a template that asks. The real date would give a resumed run other tokens. Llama 3 has this one as its default.
const DATE: [(&str, &str); 5] = [("%d", "26"), ("%b", "Jul"), ("%B", "July"), ("%m", "07"), ("%Y", "2024")];

pub struct ChatTemplate {
    environment: Environment<'static>,
    /// Such as `eos_token`.
    constants: Map<String, Value>,
}

impl ChatTemplate {
    pub fn new(source: &str, constants: Map<String, Value>) -> Result<Self> {
        let mut environment = Environment::new();
        environment
            .set_syntax(minijinja::syntax::SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_function("raise_exception", |message: String| -> Result<(), Error> {
            Err(Error::new(ErrorKind::InvalidOperation, message))
        });
        environment.add_function("strftime_now", |format: String| {
            DATE.iter().fold(format, |text, (code, value)| text.replace(code, value))
        });
        // transformers' own tag marks the replies, and changes no text.
        let source = [("generation", "if true"), ("endgeneration", "endif")].iter().fold(
            source.to_owned(),
            |text, (tag, plain)| {
                [" %}", " -%}"].iter().fold(text, |text, end| {
                    ["{% ", "{%- "].iter().fold(text, |text, start| {
                        text.replace(&format!("{start}{tag}{end}"), &format!("{start}{plain}{end}"))
                    })
                })
            },
        );
        environment.add_template_owned(NAME, source).map_err(explain)?;
        Ok(Self { environment, constants })
    }

    /// With `invites_reply`, the text ends where the assistant's next turn would begin.
    pub fn render(&self, messages: Vec<Value>, invites_reply: bool) -> Result<String> {
        let mut context = self.constants.clone();
        context.extend([("messages".into(), messages.into()), ("add_generation_prompt".into(), invites_reply.into())]);
        context.extend(["tools", "documents"].map(|absent| (absent.to_owned(), Value::Null)));
        self.environment.get_template(NAME).and_then(|template| template.render(Serde(context))).map_err(explain)
    }
}

fn explain(error: Error) -> anyhow::Error {
    anyhow!(
        "{NAME} fails at its line {}: {}",
        error.line().unwrap_or(1),
        error.detail().map_or_else(|| error.kind().to_string(), String::from)
    )
}

/// As Python writes JSON. Jinja's own filter escapes for HTML.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    let mut bytes = Vec::new();
    let written = match options.get::<Option<usize>>("indent")? {
        Some(width) => value
            .serialize(&mut Serializer::with_formatter(&mut bytes, PrettyFormatter::with_indent(&vec![b' '; width]))),
        None => value.serialize(&mut Serializer::with_formatter(&mut bytes, Spaced)),
    };
    written.map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

struct Spaced;

impl Formatter for Spaced {
    fn begin_array_value<W: ?Sized + std::io::Write>(&mut self, writer: &mut W, first: bool) -> std::io::Result<()> {
        writer.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + std::io::Write>(&mut self, writer: &mut W, first: bool) -> std::io::Result<()> {
        self.begin_array_value(writer, first)
    }

    fn begin_object_value<W: ?Sized + std::io::Write>(&mut self, writer: &mut W) -> std::io::Result<()> {
        writer.write_all(b": ")
    }
}
