//! Tables as people and spreadsheets save them.

use flockstep_data::{Csv, DataError, Pipeline};

use crate::{assert_says, folder, read, spellings};

const CLEAN: &str = "x,y,label\n1.5,-2,0\n1250.25,4,1\n5,6,2\n";

fn numbers(bytes: impl AsRef<[u8]>, csv: Csv) -> Result<Vec<Vec<f64>>, DataError> {
    read(bytes, csv)?.iter().map(|row| row.numbers()).collect()
}

#[test]
fn a_table_reads_alike_however_it_was_saved() {
    let mut forms = spellings(CLEAN);
    let others = [
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " | "),
        CLEAN.replace(',', ";").replace('.', ",").replace("1250", "1.250"),
        CLEAN.replace("1250.25", "\"1,250.25\""),
        CLEAN.replace('\n', ",,\n,,,,\n"),
        CLEAN.replace("x,y,label\n", ""),
        CLEAN.replace("x,y,label\n", "\u{feff}").replace(',', ";").replace('.', ","),
        CLEAN.replace("5,6", "\u{feff}x,y,label\n5,6"),
        CLEAN.replace("label", "\"the\nlabel\""),
        format!("sep=;\n{}", CLEAN.replace(',', ";")),
        format!("Points,,\n# made today, by hand\n\n{CLEAN}"),
        ",x,y,label\n0,1.5,-2,0\n1,1250.25,4,1\n2,5,6,2\n".into(),
    ];
    forms.extend(others.map(Into::into));
    for form in forms {
        let expected = [[1.5, -2.0, 0.0], [1250.25, 4.0, 1.0], [5.0, 6.0, 2.0]];
        let found = numbers(&form, Csv::new());
        assert_eq!(found, Ok(expected.map(Vec::from).into()), "{}", String::from_utf8_lossy(&form));
    }
}

#[test]
fn quoted_fields_keep_their_delimiters_quotes_and_lines() {
    for bytes in spellings("Text,label\n\"a, \"\"b\"\"\n\nc\",1\nd;e;f,0\n") {
        let rows = read(bytes, Csv::new()).unwrap();
        let texts = Vec::from_iter(rows.iter().map(|row| row.field("text").unwrap()));
        assert_eq!(texts, ["a, \"b\"\n\nc", "d;e;f"]);
        assert_eq!(rows[0].number("label"), Ok(1.0));
        assert_says(rows[0].field("lable"), &["\"lable\"", "[\"Text\", \"label\"]"]);
    }
}

#[test]
fn a_bad_row_is_named_by_line_and_cause() {
    let with = |row: &str| numbers(format!("{CLEAN}\n{row}\n7,8,9\n"), Csv::new());
    assert_says(with("1,2"), &["line 6", "3 columns", "has 2"]);
    assert_says(with("1,2,3,4"), &["line 6", "3 columns", "has 4"]);
    assert_says(with("1,\"2,3"), &["line 6", "never closed"]);
    assert_says(with("1,2,\"3\n4,5,a \"b\" c"), &["line 6", "in line 7", "read the file as lines"]);
    assert_says(with("1,N/A,3"), &["line 6", "\"N/A\" in column 2 (y) is not a number"]);
    assert_says(with("1,,3"), &["line 6", "\"\" in column 2"]);
    assert_says(with("1,NaN,3"), &["line 6", "not a number"]);
    assert_says(numbers("1\n1,2,3\n4,5,6\n", Csv::new()), &["line 1", "has 1"]);
    assert_says(numbers("x,y\n", Csv::new().header(true)), &["no samples"]);
}

#[test]
fn what_is_unclear_is_asked_for() {
    let words = "cat,chat\ndog,chien\n";
    assert_says(read(words, Csv::new()), &["line 1", "`header`"]);
    assert_eq!(read(words, Csv::new().header(true)).unwrap().len(), 1);
    assert_eq!(read(words, Csv::new().header(false)).unwrap().len(), 2);
    assert_says(read("1,?,3\n4,5,6\n", Csv::new()), &["line 1", "`header`"]);

    let either = "1,250;2\n3;4\n";
    assert_says(numbers(either, Csv::new()), &["line 1", "two readings", "`decimal`"]);
    assert_eq!(numbers(either, Csv::new().decimal(',')).unwrap()[0], [1.25, 2.0]);
    assert_eq!(numbers(either, Csv::new().decimal('.')).unwrap()[0], [1250.0, 2.0]);
    assert_eq!(numbers("a b c\n1 2\n", Csv::new().skip(1).delimiter(' ')).unwrap(), [[1.0, 2.0]]);
}

#[test]
fn the_numbered_header_of_pandas_is_not_a_sample() {
    let header = Vec::from_iter((0..65).map(|column| column.to_string())).join(",");
    let table = format!("{header}\n{}\n", ["7"; 65].join(","));
    assert_eq!(numbers(table, Csv::new()).unwrap(), [[7.0; 65]]);
}

#[test]
fn files_with_other_columns_are_refused() {
    let folder = folder(&[("a.csv", b"x,y\n1,2\n"), ("b.csv", b"y;x\n1;2\n")]);
    assert_says(Pipeline::scan(folder.path(), Csv::new()), &["b.csv", "\"y\" where a.csv has"]);
}

#[test]
fn no_bytes_make_a_reader_panic() {
    let mut rng = fastrand::Rng::with_seed(3);
    let alphabet =
        ["1", "a", ",", ",", ";", "\"", "\n", "\n", "\r", " ", "é", ".", "\u{feff}", "#"];
    let mut read_well = 0;
    for _ in 0..1000 {
        let text: String = (0..rng.usize(0..24)).map(|_| rng.choice(alphabet).unwrap()).collect();
        let csv = rng.choice([Csv::new(), Csv::new().header(true), Csv::new().header(false)]);
        for row in read(text, csv.unwrap()).iter().flatten() {
            read_well += usize::from(row.numbers().is_ok() || row.field(0).is_ok());
        }
    }
    assert!(read_well > 100);
}
