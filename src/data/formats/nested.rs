//! Published JSON layouts in which one object holds many rows: SQuAD's, DROP's, MultiRC's and ReCoRD's.

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

type Object = Map<String, Value>;

/// Any other object is one row.
pub fn rows_of(object: Object) -> Result<Vec<Object>> {
    let field = |key: &str| object.get(key).unwrap_or_default();
    let rows = if field("data")[0]["paragraphs"].is_array() {
        squad(field("data"))?
    } else if object.values().next().is_some_and(|passage| passage["qa_pairs"].is_array()) {
        drop(&object)?
    } else if field("passage")["questions"].is_array() {
        multirc(field("passage"))?
    } else if field("passage")["text"].is_string() && field("qas").is_array() {
        record(&field("passage")["text"], field("qas"))
    } else {
        return Ok(vec![object]);
    };
    Ok(rows.into_iter().map(serde_json::from_value).collect::<Result<_, _>>()?)
}

fn squad(articles: &Value) -> Result<Vec<Value>> {
    let mut rows = Vec::new();
    for article in articles.as_array().into_iter().flatten() {
        for paragraph in list(article, "paragraphs")? {
            for pair in list(paragraph, "qas")? {
                let answers = Vec::from_iter(list(pair, "answers")?.iter().map(|answer| &answer["text"]));
                rows.push(json!({
                    "id": pair["id"], "title": article["title"], "context": paragraph["context"],
                    "question": pair["question"], "answers": answers,
                }));
            }
        }
    }
    Ok(rows)
}

fn drop(passages: &Object) -> Result<Vec<Value>> {
    // An answer is a number, some spans of the passage, or a date.
    let text = |answer: &Value| {
        let joined = |parts: Vec<&Value>, between: &str| {
            let parts = parts
                .into_iter()
                .filter(|part| !part.is_null())
                .map(|part| part.as_str().map_or_else(|| part.to_string(), String::from));
            Vec::from_iter(parts.filter(|part| !part.is_empty())).join(between)
        };
        let forms = [
            joined(vec![&answer["number"]], ""),
            joined(answer["spans"].as_array().into_iter().flatten().collect(), ", "),
            joined(["day", "month", "year"].map(|part| &answer["date"][part]).to_vec(), " "),
        ];
        forms.into_iter().find(|form| !form.is_empty())
    };
    let mut rows = Vec::new();
    for passage in passages.values() {
        for pair in list(passage, "qa_pairs")? {
            let answers =
                [&pair["answer"]].into_iter().chain(pair["validated_answers"].as_array().into_iter().flatten());
            rows.push(json!({
                "id": pair["query_id"], "passage": passage["passage"], "question": pair["question"],
                "answers": Vec::from_iter(answers.filter_map(text)),
            }));
        }
    }
    Ok(rows)
}

fn multirc(passage: &Value) -> Result<Vec<Value>> {
    let mut rows = Vec::new();
    for question in list(passage, "questions")? {
        rows.extend(list(question, "answers")?.iter().map(|answer| {
            json!({"paragraph": passage["text"], "question": question["question"], "answer": answer["text"], "label": answer["label"]})
        }));
    }
    Ok(rows)
}

fn record(passage: &Value, queries: &Value) -> Vec<Value> {
    let row = |query: &Value| {
        let answers = Vec::from_iter(query["answers"].as_array().into_iter().flatten().map(|answer| &answer["text"]));
        json!({"passage": passage, "question": query["query"], "answers": answers})
    };
    queries.as_array().into_iter().flatten().map(row).collect()
}

fn list<'a>(object: &'a Value, key: &str) -> Result<&'a Vec<Value>> {
    object[key].as_array().with_context(|| format!("an entry has no list `{key}`, as the others have; add it"))
}
