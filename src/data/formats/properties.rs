//! What holds for all readers, on seeded random input.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;

fn read(name: &str, bytes: impl Into<Vec<u8>>, usual: Option<Format>) -> Result<Table> {
    read_file(&File::holding(name, bytes.into()), &DataSettings::default(), usual, &mut Remarks::default())
}

fn texts(table: &Table, name: &str) -> Vec<String> {
    table.rows.iter().map(|row| table.text(row, table.column(name).unwrap()).unwrap().into_owned()).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_table_comes_back_however_it_was_saved(
        rows in vec(("[a-zé]{1,2}[a-z ,;\t\"\n']{0,9}", "[0-9]"), 1..30), delimiter in 0..3usize, is_windows: bool, is_wide: bool,
    ) {
        let mut writer = csv::WriterBuilder::new().delimiter(b",;\t"[delimiter]).from_writer(Vec::new());
        [("Text", "label ")].into_iter().chain(rows.iter().map(|(a, b)| (&**a, &**b))).for_each(|row| writer.serialize(row).unwrap());
        let lines = rows.iter().map(|(text, label)| json!({"text": text, "label": label}).to_string() + "\n").collect();
        for (name, text) in [("a.csv", String::from_utf8(writer.into_inner().unwrap()).unwrap()), ("a.jsonl", lines)] {
            let text = if is_windows || is_wide { format!("\u{feff}{}", text.replace('\n', "\r\n")) } else { text };
            let bytes = if is_wide { text.encode_utf16().flat_map(u16::to_le_bytes).collect() } else { text.into_bytes() };
            let table = read(name, bytes, None).unwrap();
            prop_assert_eq!(&Vec::from_iter(texts(&table, "text").into_iter().zip(texts(&table, "label"))), &rows);
        }
    }

    #[test]
    fn sentences_come_back_from_conll_and_conllu(sentences in vec(vec(("[a-z#.é-]{1,4}", "[A-Z]{1,2}"), 1..6), 1..8), gap in "\n{1,3}") {
        let written = |word: fn(usize, &str, &str) -> String| {
            sentences.iter().map(|words| words.iter().zip(1..).map(|((text, tag), id)| word(id, text, tag)).collect::<String>() + &gap).collect::<String>()
        };
        let plain = written(|_, text, tag| format!("{text}\t{tag}\n"));
        let universal = written(|id, text, tag| format!("# n\n{id}-9\tx\t_\t_\t_\t_\t_\t_\t_\t_\n{id}\t{text}\t_\t{tag}\t_\t_\t0\t_\t_\t_\n"));
        for (table, tags) in [(read("a.conll", plain, None).unwrap(), 1), (read("a.conllu", universal, None).unwrap(), 3)] {
            let words = |row| table.list(row, table.column("tokens").unwrap()).unwrap().into_iter().map(String::from).zip(table.list(row, tags).unwrap().into_iter().map(String::from));
            prop_assert_eq!(&Vec::from_iter(table.rows.iter().map(|row| Vec::from_iter(words(row)))), &sentences);
        }
    }

    #[test]
    fn no_text_makes_a_reader_panic(text in r##"([a1 ,;\t\n"#:.é\[\]{}-]|"users"|"user_data"|"x"|"y"|"data"|"passage"){0,60}"##) {
        for format in [Format::Csv, Format::Tsv, Format::Json, Format::Conll, Format::Conllu, Format::Play, Format::Cifar, Format::Idx] {
            if let Ok(table) = read("a", &*text, Some(format)) {
                prop_assert!(table.rows.iter().all(|row| row.cells.len() <= table.columns.len()));
            }
        }
    }
}
