//! As much of S3 as a store needs, in memory, with a switch that takes it away.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outage {
    /// It answers 503.
    Refuses,
    /// It takes requests, and answers them only when it is back.
    Stalls,
    /// It answers 403, as to wrong keys.
    Denies,
}

#[derive(Default)]
struct State {
    objects: BTreeMap<String, Vec<u8>>,
    outage: Option<Outage>,
}

/// A server on loopback with the bucket `runs`. It refuses to delete in bulk.
#[derive(Clone)]
pub(crate) struct Mock {
    port: u16,
    state: Arc<Mutex<State>>,
    changed: Arc<Condvar>,
}

impl Mock {
    pub(crate) fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self {
            port: listener.local_addr().unwrap().port(),
            state: Arc::default(),
            changed: Arc::default(),
        };
        let server = mock.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let server = server.clone();
                thread::spawn(move || server.serve(&client));
            }
        });
        mock
    }

    pub(crate) fn variables(&self) -> Vec<(&'static str, String)> {
        vec![
            ("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{}", self.port)),
            ("NO_PROXY", "*".into()),
            ("AWS_ACCESS_KEY_ID", "key".into()),
            ("AWS_SECRET_ACCESS_KEY", "secret".into()),
        ]
    }

    pub(crate) fn set(&self, outage: Option<Outage>) {
        self.state.lock().unwrap().outage = outage;
        self.changed.notify_all();
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.state.lock().unwrap().objects.keys().cloned().collect()
    }

    fn serve(&self, mut client: &TcpStream) -> io::Result<()> {
        let mut reader = BufReader::new(client);
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let length = head.iter().find_map(|it| it.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body)?;
        let mut words = head.first().into_iter().flat_map(|line| line.split(' '));
        let (method, target) = (words.next().unwrap_or(""), words.next().unwrap_or(""));
        let (status, answer) = self.answer(method, target, body);
        let fields =
            "connection: close\r\netag: \"1\"\r\nlast-modified: Thu, 01 Jan 2026 00:00:00 GMT";
        let head =
            format!("HTTP/1.1 {status} -\r\n{fields}\r\ncontent-length: {}\r\n\r\n", answer.len());
        client.write_all(&[head.as_bytes(), if method == "HEAD" { &[] } else { &answer }].concat())
    }

    fn answer(&self, method: &str, target: &str, body: Vec<u8>) -> (u16, Vec<u8>) {
        let stalls = |state: &mut State| state.outage == Some(Outage::Stalls);
        let State { objects, outage } =
            &mut *self.changed.wait_while(self.state.lock().unwrap(), stalls).unwrap();
        let name = target.strip_prefix("/runs/").unwrap_or_default();
        let prefix = target.split(['?', '&']).find_map(|part| part.strip_prefix("prefix="));
        match (*outage, method, prefix) {
            (Some(Outage::Denies), ..) => (403, Vec::new()),
            (Some(_), ..) => (503, Vec::new()),
            (_, "GET", Some(prefix)) => (200, listing(objects, &prefix.replace("%2F", "/")).into()),
            (_, "GET" | "HEAD", _) => {
                objects.get(name).map_or((404, Vec::new()), |it| (200, it.clone()))
            }
            (_, "PUT", _) => {
                objects.insert(name.into(), body);
                (200, Vec::new())
            }
            (_, "DELETE", _) => {
                objects.remove(name);
                (204, Vec::new())
            }
            _ => (405, Vec::new()),
        }
    }
}

fn listing(objects: &BTreeMap<String, Vec<u8>>, prefix: &str) -> String {
    let is_inside = |name: &str| name.strip_prefix(prefix).is_some_and(|rest| !rest.contains('/'));
    let entries = objects.iter().filter(|(name, _)| is_inside(name)).map(|(name, bytes)| {
        let time = "<LastModified>2026-01-01T00:00:00Z</LastModified>";
        format!("<Contents><Key>{name}</Key><Size>{}</Size>{time}</Contents>", bytes.len())
    });
    format!("<ListBucketResult>{}</ListBucketResult>", String::from_iter(entries))
}
