//! Files that are one JSON array.

use flockstep_data::Format;
use serde_json::{Value, json};

use crate::{assert_says, read, spellings};

fn items(bytes: impl AsRef<[u8]>) -> Vec<Value> {
    let records = read(bytes, Format::JsonArray).unwrap();
    records.iter().map(|record| record.json().unwrap()).collect()
}

#[test]
fn an_array_has_the_same_items_however_it_is_laid_out_and_saved() {
    let whole = json!([{"a": "], \"é\\", "b": [1, {"c": null}]}, "[", -1.5, [], true]);
    for text in [whole.to_string(), format!("{whole:#}")] {
        for bytes in spellings(&(text + "\n")) {
            assert_eq!(Value::from(items(bytes)), whole);
        }
    }
}

#[test]
fn what_is_not_one_whole_array_is_refused_with_its_line() {
    let flawed = ["[1,\n2", "[1,\n{\"a\": ", "[1,\n2] 3", "[1,\n,2]", "[1,\n2 3]", "\n{\"a\": 1}"];
    for text in flawed {
        assert_says(read(text, Format::JsonArray), &["file, line 2"]);
    }
}
