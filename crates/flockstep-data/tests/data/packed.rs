//! Compressed files and tar files, and the index that spares a second scan.

use std::io::Write;

use flockstep_data::{Cache, Format, Pipeline, Plan, Upstream};

use crate::server::{Fault, Server};
use crate::{assert_says, folder, numbered, numbered_file, read, small_shards, spellings, texts};

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut file = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    file.write_all(bytes).unwrap();
    file.finish().unwrap()
}

fn tar(members: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in members {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        archive.append_data(&mut header, name, *bytes).unwrap();
    }
    archive.into_inner().unwrap()
}

/// Lines that gzip can only halve, so that the file has several pieces.
fn noise(lines: usize) -> Vec<String> {
    let mut rng = fastrand::Rng::with_seed(1);
    (0..lines).map(|_| (0..8).map(|_| format!("{:032x}", rng.u128(..))).collect()).collect()
}

#[test]
fn a_compressed_file_reads_as_the_plain_one_in_every_spelling() {
    for bytes in spellings("\"é\"\n[1]\n{}\n") {
        let (front, back) = bytes.split_at(bytes.len() / 2);
        for file in [gzip(&bytes), [gzip(front), gzip(back)].concat()] {
            let records = read(file, Format::JsonLines).unwrap();
            let found = records.iter().map(|record| record.text().unwrap());
            assert!(found.eq(["\"é\"", "[1]", "{}"]));
        }
    }
}

#[test]
fn a_folder_has_its_compressed_files_and_none_twice() {
    let (one, two) = (gzip(b"1\n"), gzip(b"2\n"));
    let files = folder(&[
        ("a.jsonl", b"1\n"),
        ("a.jsonl.gz", &one),
        ("b.jsonl.gz", &two),
        ("b.jsonl.zst", b""),
    ]);
    let pipeline = Pipeline::scan(files.path(), Format::JsonLines).unwrap();
    assert_eq!(texts(&pipeline).unwrap(), ["1", "2"]);
}

#[test]
fn a_file_that_is_cut_or_damaged_is_never_read_as_a_shorter_one() {
    let samples = [("a.txt", &b"a"[..]), ("a.cls", b"1"), ("b.txt", b"b"), ("b.cls", b"2")];
    let whole = tar(&samples);
    assert_eq!(read(&whole, Format::WebDataset).unwrap().len(), 2);
    for end in (256..=4096).step_by(256) {
        assert_says(read(&whole[..end], Format::WebDataset), &["file"]);
    }
    assert_says(read([&whole[..2048], &[0; 102_400]].concat(), Format::WebDataset), &["zeros"]);
    let mut whole = gzip(&numbered_file());
    for end in (4..whole.len()).step_by(97) {
        assert_says(read(&whole[..end], Format::Lines), &["file", "cut short"]);
    }
    assert_says(read(&whole[..whole.len() - 1], Format::Lines), &["after line 999"]);
    let middle = whole.len() / 2;
    whole[middle] ^= 1;
    assert_says(read(whole, Format::Lines), &["file", "line"]);
}

#[test]
fn any_sample_of_a_compressed_file_is_found_in_any_order() {
    let files = folder(&[("a.txt.gz", &gzip(&numbered_file()))]);
    let pipeline = Pipeline::scan(files.path(), small_shards()).unwrap();
    for index in [999, 0, 500, 550, 499, 998] {
        assert_eq!(pipeline.get(&[index]).unwrap()[0].text().unwrap(), numbered()[index as usize]);
    }
}

#[test]
fn an_indexed_file_is_not_scanned_again_and_a_change_is_found_when_it_is_read() {
    let lines = noise(16_000);
    let server = Server::start(&[("/a.txt.gz", &gzip(lines.join("\n").as_bytes()))]);
    let cache = folder(&[]);
    let open = || {
        let upstream = Upstream::new(format!("{}/a.txt.gz", server.url)).attempts(2);
        let plan = Plan::new(Format::Lines).shard_size(1 << 16);
        Pipeline::scan(upstream.cache(Cache::new(cache.path(), 1 << 30)), plan).unwrap()
    };
    drop(open());
    server.state().ranges.clear();
    let pipeline = open();
    assert_eq!(server.state().ranges, [""; 0]);

    server.state().faults = [Fault::FlipBit].into();
    assert_eq!(pipeline.get(&[0]).unwrap()[0].text().unwrap(), lines[0]);
    assert_eq!(server.state().ranges, ["0-1048575"; 2]);
    server.state().files.get_mut("/a.txt.gz").unwrap()[2_000_000] ^= 1;
    assert_says(pipeline.get(&[15_999]), &["/a.txt.gz", "record", "hash"]);
}
