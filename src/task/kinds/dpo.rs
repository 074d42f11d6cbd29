//! Direct preference optimisation (Rafailov et al., 2023, arXiv:2305.18290).

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tch::Tensor;

use crate::compute::Seed;
use crate::data::dialogue::{ASSISTANT, Turn, USER};
use crate::data::{Classes, DataSettings, Field, Numbered, Remarks, Row, Splits, Table};
use crate::model::{Head, Sequence, Start};
use crate::settings::Positive;
use crate::settings::fill;
use crate::task::Objective;
use crate::task::text::{CUT, Converted, Encoder, Prompter, convert, predicting};
use crate::task::{Content, Dataset, Example, Metrics, PairLoss, Tally, Trainer, Verdict};

/// Direct preference optimisation, on pairs of replies.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Dpo {
    /// How strongly the model is held to its reference.
    beta: Positive,
}

impl Default for Dpo {
    fn default() -> Self {
        Self { beta: Positive(0.1) }
    }
}

impl PairLoss for Dpo {
    fn margins_and_losses(&self, gains: &Tensor) -> [Tensor; 2] {
        let margins = gains * self.beta.0;
        [margins.shallow_clone(), -margins.log_sigmoid()]
    }
}

impl Trainer for Dpo {
    fn prepare(&self, data: &mut DataSettings, model: &Start, seed: Seed) -> Result<Dataset> {
        data.allow_only(&["prompt", "chosen", "rejected", "template", "context", "system", "max_length"], "dpo")?;
        model.require_transformer("dpo")?;
        let encoder = Encoder::for_decoder(data, model)?;
        let examples = Splits::load(data, None, seed, |rows, data, remarks| pairs(rows, data, &encoder, remarks))?;
        Ok(Dataset { examples, ..Dataset::default() })
    }

    fn head(&self, _: &Dataset) -> Head {
        Head::NextToken
    }

    fn predict(&self, _: &Tensor) -> Option<Tensor> {
        None
    }

    fn objective(&self) -> Objective<'_> {
        Objective::Pairs(self)
    }

    /// The reference has no dropout, and would differ from the model before any step.
    fn fill_in(&self, experiment: &mut Value) {
        fill(experiment, "model", json!({"dropout": 0}));
    }

    /// The rejected reply is preferred.
    fn mislabel(&self, example: &Example, _: usize) -> Example {
        let [first, second] = example.sequences() else { unreachable!("an example is a pair") };
        let (chosen, rejected) = example.targets.split_at(first.read.len());
        let shared = &first.tokens[..=second.borrowed as usize];
        pair([rejected, chosen].map(|reply| [shared, reply].concat())).expect("the replies differ")
    }

    fn metrics(&self, tally: &Tally, _: &Classes) -> Metrics {
        vec![("accuracy", tally.accuracy().unwrap_or_default()), ("reward_margin", tally.margin().unwrap_or_default())]
    }

    fn describe(&self, _: &Example, verdict: &Verdict, _: &Classes) -> Value {
        json!({"reward_margin": verdict.margin})
    }
}

fn pairs(
    table: &Table,
    data: &mut DataSettings,
    encoder: &Encoder,
    remarks: &mut Remarks,
) -> Result<Vec<Numbered<Example>>> {
    let chosen = Field::new(table, "chosen", table.infer("chosen", &mut data.chosen, || table.first_of(&["chosen"]))?)?;
    let rejected =
        Field::new(table, "rejected", table.infer("rejected", &mut data.rejected, || table.first_of(&["rejected"]))?)?;
    let has_turns = table.rows.first().is_some_and(|row| !matches!(chosen.dialogue(row), Ok(None)));
    let (prompter, limit, end) =
        (Prompter::new(table, data, encoder, has_turns)?, encoder.max_length, encoder.tokenizer.end()?);
    let whole = |field: &Field, row: &Row| {
        let own =
            field.dialogue(row)?.map_or_else(|| field.fill(row).map(|text| vec![Turn::new(ASSISTANT, text)]), Ok)?;
        let history = if own.iter().any(|turn| turn.role == USER) { Vec::new() } else { prompter.history(row)? };
        anyhow::Ok([history, own].concat())
    };
    convert(table, remarks, |row| {
        let dialogues = [whole(&chosen, row)?, whole(&rejected, row)?];
        let Some(reply) =
            dialogues[0].iter().zip(&dialogues[1]).position(|(chosen, rejected)| !chosen.equals(rejected))
        else {
            return Ok(Converted::left_out(ALIKE));
        };
        if reply == 0 || !dialogues.iter().all(|turns| turns[reply].is_reply()) {
            return Ok(Converted::left_out("rows left out for not being two replies to one prompt"));
        }
        let goes_on = dialogues.iter().any(|turns| turns.len() > reply + 1);
        let exchanges = |history: &[Turn]| {
            let [chosen, rejected] = dialogues
                .each_ref()
                .map(|own| prompter.exchange(row, &[history, &own[reply..=reply]].concat(), usize::MAX));
            anyhow::Ok((chosen?.0, rejected?.0))
        };
        let (mut chosen, mut rejected) = exchanges(&dialogues[0][..reply])?;
        let longest = chosen.reply_length().max(rejected.reply_length());
        let is_long = chosen.prompt.length() + longest > limit;
        if is_long {
            (chosen, rejected) =
                exchanges(&prompter.recent(row, &dialogues[0][..reply], limit - longest.min(limit / 2))?)?;
        }
        let fitted = [chosen.fit(limit, longest, end)?, rejected.fit(limit, longest, end)?];
        let remark =
            goes_on.then_some("dialogues cut after the first turn in which they differ").or(is_long.then_some(CUT));
        let example = pair(fitted.map(|own| own.tokens.into_iter().map(|(id, _)| id).collect()));
        Ok(example.map_or(Converted::left_out(ALIKE), |example| Converted(Some(example), remark)))
    })
}

const ALIKE: &str = "rows left out for having two replies that are alike, as far as `data.max_length` reaches";

/// What the two have in common is computed once and never scored, since it cancels in the loss.
fn pair(texts: [Vec<u32>; 2]) -> Option<Example> {
    let common =
        texts[0].iter().zip(&texts[1]).position(|(first, second)| first != second).filter(|&common| common > 0)?;
    let marked = |ids: &[u32], first: usize| {
        predicting(&Vec::from_iter(ids.iter().zip(0..).map(|(&id, place)| (id, place >= first))))
    };
    let ((first, chosen), (second, rejected)) = (marked(&texts[0], common), marked(&texts[1][common - 1..], 1));
    Some(Example::new(
        Content::Text(vec![first, Sequence { borrowed: common as u32 - 1, ..second }]),
        [chosen, rejected].concat(),
    ))
}
