//! Turns to text, by Alpaca's or Vicuna's layout or the model's own chat template, and from there to tokens.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::{Encoder, Exchange, Tokens};
use crate::data::Filled;
use crate::data::dialogue::Turn;
use crate::model::ChatTemplate;
use crate::settings::unknown;

pub const NONE: &str = "none";
pub const VICUNA: &str = "vicuna";
pub const CHAT: &str = "chat";
const ALPACA: &str = "alpaca";

/// The opening sentences are those that models tuned in these layouts were trained with.
const ALPACA_SOURCE: &str = r"
{%- if messages[0].role == 'system' %}{{ messages[0].content }}
{%- elif messages | selectattr('has_input') | list %}Below is an instruction that describes a task, paired with an input that provides further context. Write a response that appropriately completes the request.
{%- else %}Below is an instruction that describes a task. Write a response that appropriately completes the request.
{%- endif %}
{%- for message in messages %}
{%- if message.role == 'user' %}{{ '\n\n### Instruction:\n' + message.content }}
{%- elif message.role == 'assistant' %}{{ '\n\n### Response:\n' + message.content + eos_token }}
{%- elif message.role != 'system' or not loop.first %}{{ raise_exception('alpaca has no place for a turn of `' + message.role + '` here') }}
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '\n\n### Response:\n' }}{% endif %}";
const VICUNA_SOURCE: &str = r"
{%- if messages[0].role == 'system' %}{{ messages[0].content + ' ' }}
{%- else %}A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, detailed, and polite answers to the user's questions.{{ ' ' }}
{%- endif %}
{%- for message in messages %}
{%- if message.role == 'user' %}{{ 'USER: ' + message.content + ' ' }}
{%- elif message.role == 'assistant' %}{{ 'ASSISTANT: ' + message.content + eos_token }}
{%- elif message.role != 'system' or not loop.first %}{{ raise_exception('vicuna has no place for a turn of `' + message.role + '` here') }}
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}ASSISTANT:{% endif %}";

/// Stands before and after a turn's number, in place of its content. It is from Unicode's private area.
const MARK: char = '\u{f8f0}';

pub struct Layout<'a> {
    encoder: &'a Encoder,
    name: String,
    template: ChatTemplate,
}

/// Each turn that the text shows, with its bytes.
type Places = Vec<(usize, Range<usize>)>;

impl<'a> Layout<'a> {
    /// `None` for the name that means none.
    pub fn named(name: &str, encoder: &'a Encoder) -> Result<Option<Self>> {
        let source = match name {
            NONE => return Ok(None),
            ALPACA => Some(ALPACA_SOURCE),
            VICUNA => Some(VICUNA_SOURCE),
            CHAT => None,
            _ => bail!(unknown("template", name, &[ALPACA, VICUNA, CHAT, NONE])),
        };
        Ok(Some(Self { encoder, name: name.to_owned(), template: encoder.tokenizer.chat_template(source)? }))
    }

    pub fn add_context(&self, turn: &mut Turn, context: &Filled) {
        turn.content.append(if self.name == ALPACA { "\n\n### Input:\n" } else { "\n\n" }, context);
        turn.extras.extend((self.name == ALPACA).then(|| ("has_input".to_owned(), true.into())));
    }

    /// The turns, up to where the assistant would go on.
    pub fn opening(&self, turns: &[Turn]) -> Result<Tokens> {
        Ok(self.encode(turns, true)?.0)
    }

    /// The turns, up to the end of one of their replies, of which there must be one. That is the last that fits `limit`
    /// or starts in its first half, or else the first. It also says whether later replies were left out.
    pub fn exchange(&self, turns: &[Turn], limit: usize) -> Result<(Exchange, bool)> {
        let (Tokens(mut tokens), places) = self.encode(turns, false)?;
        let first_from = |byte: usize| {
            tokens.iter().position(|token| !token.is_frame && token.bytes.start >= byte).unwrap_or(tokens.len())
        };
        let mut replies = Vec::new();
        for (number, (_, bytes)) in
            places.iter().enumerate().filter(|(_, (turn, bytes))| turns[*turn].is_reply() && !bytes.is_empty())
        {
            let start =
                tokens.iter().position(|token| token.bytes.end > bytes.start).context("a reply has no tokens")?;
            let (end, next) = (
                first_from(bytes.end),
                places.get(number + 1).map_or(tokens.len(), |(_, next)| first_from(next.start)),
            );
            let ending = tokens[end..next].iter().position(|token| self.encoder.tokenizer.is_special(token.id));
            replies.push([start, end, ending.map_or(end, |last| end + last + 1)]);
        }
        ensure!(!replies.is_empty(), "the template shows none of the assistant's turns");
        let chosen = replies.iter().rposition(|[start, _, stop]| *stop <= limit || *start <= limit / 2).unwrap_or(0);
        replies[..chosen]
            .iter()
            .for_each(|[start, _, stop]| tokens[*start..*stop].iter_mut().for_each(|token| token.is_reply = true));
        let [start, end, stop] = replies[chosen];
        let ending = if stop > end {
            tokens[end..stop].iter().map(|token| token.id).collect()
        } else {
            vec![self.encoder.tokenizer.end()?]
        };
        let mut reply = tokens.split_off(start);
        reply.truncate(end - start);
        reply.iter_mut().for_each(|token| token.field = Some(0));
        Ok((Exchange { prompt: Tokens(tokens), reply: Tokens(reply), ending }, chosen + 1 < replies.len()))
    }

    /// The whole text is tokenised at once, as transformers does it. A chat template has its own start token.
    fn encode(&self, turns: &[Turn], invites_reply: bool) -> Result<(Tokens, Places)> {
        let render = |content: &dyn Fn(usize, &str) -> String| {
            let message = |(number, turn): (usize, &Turn)| {
                let own = [
                    ("role".to_owned(), turn.role.as_str().into()),
                    ("content".to_owned(), content(number, &turn.content.text).into()),
                ];
                Value::Object(own.into_iter().chain(turn.extras.clone()).collect())
            };
            self.template.render(turns.iter().enumerate().map(message).collect(), invites_reply)
        };
        let text = render(&|_, text| text.to_owned())?;
        let outline = render(&|number, text| {
            if text.trim().is_empty() { text.to_owned() } else { format!("{MARK}{number}{MARK}") }
        })?;
        let mut places = locate(&text, &outline, turns)
            .context("the chat template's own words depend on what the turns say, so the two cannot be told apart")?;
        let spans = places.iter().flat_map(|(turn, bytes)| own_spans(&turns[*turn].content, &text, bytes)).collect();
        // The model must write the space before a reply, since an invitation to reply leaves it out.
        places.iter_mut().for_each(|(_, bytes)| bytes.start = text[..bytes.start].trim_end_matches(' ').len());
        Ok((self.encoder.encode(&[Filled { text, spans }], self.name != CHAT)?.open_ended(), places))
    }
}

/// Finds the turns in `text` by the template's own words, which `outline` has between the turns' numbers.
fn locate(text: &str, outline: &str, turns: &[Turn]) -> Option<Places> {
    let parts: Vec<&str> = outline.split(MARK).collect();
    let (mut at, mut places) = (text.starts_with(parts[0]).then_some(parts[0].len())?, Places::new());
    let pairs = parts[1..].as_chunks::<2>().0;
    for (place, [number, words]) in pairs.iter().enumerate() {
        let (turn, rest): (usize, _) = (number.parse().ok()?, &text[at..]);
        // A template may trim a turn or take a part out of it, and a turn may hold the template's words.
        let content = turns.get(turn)?.content.text.as_str();
        let known = [content, content.trim_start(), content.trim_end(), content.trim()]
            .into_iter()
            .find(|known| rest.strip_prefix(known).is_some_and(|after| after.starts_with(words)));
        let length = if place + 1 == pairs.len() {
            rest.strip_suffix(words)?.len()
        } else {
            known.map(str::len).or_else(|| rest.find(words))?
        };
        places.push((turn, at..at + length));
        at += length + words.len();
    }
    Some(places)
}

/// The bytes of `text` that came from the row, within those of one turn.
fn own_spans(content: &Filled, text: &str, bytes: &Range<usize>) -> Vec<Range<usize>> {
    let Some(trimmed) = content.text.find(&text[bytes.clone()]) else { return vec![bytes.clone()] };
    let moved = |byte: usize| (bytes.start + byte.saturating_sub(trimmed)).min(bytes.end);
    content.spans.iter().map(|span| moved(span.start)..moved(span.end)).collect()
}
