//! What the text tasks share: the tokenizer, the length limit, and cutting text to it.

mod exchange;
mod layout;
mod prompter;
mod tokens;

use std::num::NonZeroUsize;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;

pub use self::exchange::{Exchange, predicting};
pub use self::prompter::{Prompter, prompts_of, table_of_prompts, usual_response};
use self::tokens::{Token, Tokens};
use crate::data::{DataSettings, Filled, Numbered, Remarks, Row, Table};
use crate::model::{NO_DECODER, Start, Tokenizer};

/// `data.max_length` if it is not set and the model can read as much.
const USUAL_LENGTH: usize = 512;

const USUAL_CHARACTERS: usize = 80;
/// Of one example, or of a stretch of a document that cannot be cut.
const MOST_TEXT_BYTES: usize = 4 << 20;
const BLOCK_BYTES: usize = 1 << 16;

pub const CUT: &str = "rows cut to `data.max_length`";

pub const UNKNOWN: &str = "rows with characters that the model has no number for, which it reads as `}`";

pub struct Encoder {
    pub tokenizer: Tokenizer,
    pub max_length: usize,
    pub is_causal: bool,
    pub restarts: bool,
    /// The layout that the model was tuned in.
    template: Option<String>,
    /// The tokens of one text and of a pair, with one token in each text's place, if texts can be taken word by word.
    frames: Option<[Tokens; 2]>,
}

impl Encoder {
    pub fn new(data: &mut DataSettings, model: &Start) -> Result<Self> {
        let geometry =
            model.geometry().context("`model.name`: this model reads images; for text, name a pretrained model, or give a TorchScript module a `model.tokenizer`")?;
        let usual = if model.pretrained.is_some() { USUAL_LENGTH } else { USUAL_CHARACTERS };
        let max_length = data.max_length.map_or(usual.min(geometry.positions), usize::from);
        let positions = geometry.positions;
        ensure!(
            max_length <= positions,
            "`data.max_length` is {max_length}, but the model reads at most {positions} tokens"
        );
        data.max_length = NonZeroUsize::new(max_length);
        let mut encoder = Self {
            frames: None,
            tokenizer: model.tokenizer()?,
            max_length,
            template: model.template.clone(),
            is_causal: geometry.causal,
            restarts: geometry.restarts,
        };
        if encoder.tokenizer.words.is_some() {
            let mut frames =
                [encoder.encode(&[Filled::of("a")], true)?, encoder.encode(&[Filled::of("a"), Filled::of("a")], true)?];
            frames.iter_mut().for_each(|frame| frame.0.dedup_by(|a, b| a.field.is_some() && a.field == b.field));
            encoder.frames = Some(frames).filter(|[_, pair]| pair.length() - pair.fixed() == 2);
        }
        Ok(encoder)
    }

    pub fn for_decoder(data: &mut DataSettings, model: &Start) -> Result<Self> {
        Self::new(data, model).and_then(|encoder| encoder.is_causal.then_some(encoder).context(NO_DECODER))
    }

    /// The model's start token, if it has one, and the text's tokens. A tokenizer needs over a hundred times a text's
    /// size, so a long text is taken in blocks, on all cores.
    pub fn encode_document(&self, text: &str) -> Result<Vec<u32>> {
        let encode = |(index, block): (usize, &str)| {
            let Tokens(tokens) = self.encode_plain(&[Filled::of(block)])?.open_ended();
            Ok(Vec::from_iter(tokens.into_iter().filter(|token| index == 0 || !token.is_frame).map(|token| token.id)))
        };
        Ok(blocks(text, BLOCK_BYTES).into_par_iter().enumerate().map(encode).collect::<Result<Vec<_>>>()?.concat())
    }

    /// As [`Self::encode`], framed, for a caller that does not read the tokens' bytes. It is several times faster.
    pub fn encode_plain(&self, texts: &[Filled]) -> Result<Tokens> {
        let are_whole = texts.iter().all(|own| matches!(&own.spans[..], [only] if only.len() == own.text.len()));
        let Some((words, frames)) = self.tokenizer.words.as_ref().zip(self.frames.as_ref()).filter(|_| are_whole)
        else {
            return self.encode(texts, true);
        };
        check_length(texts)?;
        let mut tokens = Vec::new();
        for token in &frames[texts.len() - 1].0 {
            match token.field {
                Some(field) => tokens.extend(
                    words.ids(&self.tokenizer, &texts[field].text)?.into_iter().map(|id| Token { id, ..token.clone() }),
                ),
                None => tokens.push(token.clone()),
            }
        }
        Ok(Tokens(tokens))
    }

    /// One text or a pair. `framed` adds the model's start and separator tokens.
    pub fn encode(&self, texts: &[Filled], framed: bool) -> Result<Tokens> {
        check_length(texts)?;
        let encoding = match texts {
            [first, second] => self.tokenizer.encode((first.text.as_str(), second.text.as_str()), framed)?,
            _ => self.tokenizer.encode(texts[0].text.as_str(), framed)?,
        };
        let sources = encoding.get_sequence_ids();
        let token = |index: usize| {
            let (start, end) = encoding.get_offsets()[index];
            let field = sources[index].and_then(|source| {
                let Filled { text, spans } = &texts[source];
                // A token may start with the template's space and still be the field's.
                let holds = |span: &Range<usize>| match text.get(start..span.start).filter(|before| !before.is_empty())
                {
                    Some(before) => before.trim().is_empty() && end > span.start,
                    None => start >= span.start,
                };
                let span = spans.iter().position(|span| end <= span.end && holds(span))?;
                Some(source * texts[0].spans.len() + span)
            });
            Token {
                id: encoding.get_ids()[index],
                bytes: start..end,
                is_reply: false,
                field,
                is_frame: sources[index].is_none(),
                is_second: encoding.get_type_ids()[index] > 0,
            }
        };
        Ok(Tokens((0..encoding.len()).map(token).collect()))
    }
}

fn check_length(texts: &[Filled]) -> Result<()> {
    let bytes: usize = texts.iter().map(|own| own.text.len()).sum();
    ensure!(
        bytes <= MOST_TEXT_BYTES,
        "a text of {bytes} bytes is over the limit of {} MiB; cut it, or look for a quote that is left open",
        MOST_TEXT_BYTES >> 20
    );
    Ok(())
}

/// Cuts only before a space between two words, where tokenizers cut anyway. A script without spaces is cut before a line break.
fn blocks(mut text: &str, least_bytes: usize) -> Vec<&str> {
    let is_gap =
        |bytes: &[u8]| bytes[0].is_ascii_alphanumeric() && bytes[1] == b' ' && bytes[2].is_ascii_alphanumeric();
    let mut blocks = Vec::new();
    let find_gap = |rest: &[u8]| {
        let near = || rest.windows(3).take(MOST_TEXT_BYTES / 4);
        near()
            .position(is_gap)
            .or_else(|| near().position(|bytes| bytes[1] == b'\n').filter(|_| rest.len() > MOST_TEXT_BYTES / 4))
    };
    while let Some(gap) = text.as_bytes().get(least_bytes..).and_then(find_gap) {
        let (block, rest) = text.split_at(least_bytes + gap + 1);
        blocks.push(block);
        text = rest;
    }
    blocks.push(text);
    blocks
}

/// What became of one row: something or nothing, and what to tell the user of it.
pub struct Converted<T>(pub Option<T>, pub Option<&'static str>);

impl<T> Converted<T> {
    pub fn left_out(reason: &'static str) -> Self {
        Self(None, Some(reason))
    }
}

/// Converts the rows on all cores. An error is that of the first bad row.
pub fn convert<T: Send>(
    table: &Table,
    remarks: &mut Remarks,
    row: impl Fn(&Row) -> Result<Converted<T>> + Send + Sync,
) -> Result<Vec<Numbered<T>>> {
    let results: Vec<Result<Converted<T>>> = table.rows.par_iter().map(row).collect();
    let mut kept = Vec::with_capacity(results.len());
    for (number, (result, row)) in results.into_iter().zip(&table.rows).enumerate() {
        let Converted(value, remark) = result.with_context(|| row.line)?;
        kept.extend(value.map(|value| (number, value)));
        remark.into_iter().for_each(|remark| remarks.add(remark, row.line));
    }
    Ok(kept)
}

#[cfg(test)]
mod tests {
    #[test]
    fn blocks_end_between_words_and_lose_nothing() {
        assert_eq!(super::blocks("a b c. é d e  f g", 2), ["a b", " c. é d", " e  f", " g"]);
    }
}
