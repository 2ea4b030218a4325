//! Lines, paragraphs and JSON Lines.

use flockstep_data::{Format, Pipeline, Plan};

use crate::{assert_says, folder, read, spellings, texts};

fn samples(bytes: impl AsRef<[u8]>, plan: impl Into<Plan>) -> Vec<String> {
    read(bytes, plan).unwrap().iter().map(|record| record.text().unwrap().into()).collect()
}

#[test]
fn text_reads_alike_however_it_was_saved() {
    // U+0A0D and U+0D0A hold the bytes of line endings in UTF-16.
    for bytes in spellings("naïve 🐑 \n  \u{a0d}\u{d0a}\n\nflock\n") {
        assert_eq!(samples(&bytes, Format::Lines), ["naïve 🐑", "  \u{a0d}\u{d0a}", "flock"]);
        assert_eq!(samples(&bytes, Format::Paragraphs), ["naïve 🐑\n  \u{a0d}\u{d0a}", "flock"]);
    }
}

#[test]
fn json_lines_read_alike_however_they_were_saved() {
    for bytes in spellings("{\"a\": \"é\"}\n\n  [1, 2] \n") {
        assert_eq!(samples(bytes, Format::JsonLines), ["{\"a\": \"é\"}", "[1, 2]"]);
    }
}

#[test]
fn another_encoding_is_asked_for_and_not_guessed() {
    let latin = b"plain\nna\xefve\n";
    assert_says(read(latin, Format::Lines), &["line 2", "not valid UTF-8", "encoding"]);
    assert_eq!(samples(latin, Plan::new(Format::Lines).encoding("latin1")), ["plain", "naïve"]);
    assert_says(read(latin, Plan::new(Format::Lines).encoding("morse")), &["\"morse\""]);
    assert_says(read(b"u\0n\0m\0a\0r\0k\0e\0d\0", Format::Lines), &["line 1", "UTF-16"]);
    assert_says(read(b"\xff\xfea\0b", Format::Lines), &["not valid UTF-16LE"]);
    assert_says(read("\n \n", Format::Lines), &["no samples"]);
}

#[test]
fn bad_json_is_named_by_line() {
    assert_says(read("{}\n\n{\"a\": 1,}\n", Format::JsonLines), &["line 3", "column 9"]);
    assert_says(read("[\n  {}\n]\n", Format::JsonLines), &["line 1", "one whole value"]);
    let records = read("[1]\n[\"2\"]\n", Format::JsonLines).unwrap();
    assert_eq!(records[0].json::<Vec<u8>>().unwrap(), [1]);
    assert_says(records[1].json::<Vec<u8>>(), &["line 2", "expected u8"]);
}

#[test]
fn lines_that_straddle_the_pieces_of_a_scan_are_whole() {
    // The first piece of 4 MiB ends between a CR and its LF, and the second within a character.
    let lines = ["a".repeat((4 << 20) - 1), "é".repeat(3 << 20), "end".into()];
    let folder = folder(&[("a.txt", lines.join("\r\n").as_bytes())]);
    let pipeline = Pipeline::scan(folder.path(), Format::Lines).unwrap();
    assert!(texts(&pipeline).unwrap() == lines);
    assert_says(Err::<(), _>(pipeline.get(&[2]).unwrap()[0].reject("")), &["line 3"]);
}
