//! One tab of a headless Chromium, driven through its DevTools pipe.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update --no-proxy-server \
    --ignore-certificate-errors --remote-debugging-pipe";
/// It reaches loopback and the hosts that the integration tests make, and nothing else.
const HOSTS: &str = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE 10.77.0.*";
/// Chromium reads descriptor 3 and writes 4, and ends when they close.
const WITH_PIPE: &str = r#"exec "$@" 3<&0 4>&1 </dev/null >/dev/null"#;
/// Far longer than any wait takes on a busy machine.
const DEADLINE: Duration = Duration::from_secs(60);

/// A script error in its page fails the test.
pub struct Browser {
    child: Child,
    messages: Receiver<Value>,
    calls: u64,
    session: Option<Value>,
    _profile: TempDir,
}

impl Browser {
    /// Starts `TEST_CHROMIUM` or `chromium`, with a window 1280 px wide, and opens `url`.
    pub fn open(url: &str) -> Self {
        let (profile, mut command) = (TempDir::new().unwrap(), Command::new("sh"));
        command.args(["-c", WITH_PIPE, "sh"]);
        command.arg(std::env::var_os("TEST_CHROMIUM").unwrap_or("chromium".into()));
        command.args(FLAGS.split_whitespace()).arg(HOSTS);
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        command.arg(format!("--user-data-dir={}", profile.path().display()));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().unwrap();
        let (output, (send, messages)) = (child.stdout.take().unwrap(), mpsc::channel());
        thread::spawn(move || {
            let mut texts = BufReader::new(output).split(0).map_while(Result::ok);
            texts.try_for_each(|text| send.send(serde_json::from_slice(&text).ok()?).ok())
        });
        let mut browser = Self { child, messages, calls: 0, session: None, _profile: profile };
        let target = browser.call("Target.createTarget", json!({"url": "about:blank"}));
        let attach = json!({"targetId": target["targetId"], "flatten": true});
        browser.session = Some(browser.call("Target.attachToTarget", attach)["sessionId"].take());
        browser.call("Runtime.enable", json!({}));
        browser.resize(1280);
        browser.call("Page.navigate", json!({"url": url}));
        browser.waits_for("location.href !== 'about:blank' && document.readyState === 'complete'");
        browser
    }

    /// Gives the window this width. Under 600 px it is a phone's.
    pub fn resize(&mut self, width: u32) {
        let size =
            json!({"width": width, "height": 844, "deviceScaleFactor": 1, "mobile": width < 600});
        self.call("Emulation.setDeviceMetricsOverride", size);
        self.eval("dispatchEvent(new Event('resize'))");
    }

    /// The value of a JavaScript `expression`.
    #[track_caller]
    pub fn eval(&mut self, expression: &str) -> Value {
        let parameters = json!({"expression": expression, "returnByValue": true});
        let mut answer = self.call("Runtime.evaluate", parameters);
        assert!(answer["exceptionDetails"].is_null(), "{expression}: {answer:#}");
        answer["result"]["value"].take()
    }

    /// The text of each element that `selector` finds and a user can see, with single spaces.
    pub fn texts(&mut self, selector: &str) -> Vec<String> {
        serde_json::from_value(self.eval(&texts_of(selector))).unwrap()
    }

    /// Waits until those texts have `words`.
    #[track_caller]
    pub fn shows(&mut self, selector: &str, words: &str) {
        self.waits_for(&format!("{}.join(' ').includes({})", texts_of(selector), json!(words)));
    }

    /// Waits until a JavaScript `condition` is true.
    #[track_caller]
    pub fn waits_for(&mut self, condition: &str) {
        let began = Instant::now();
        while self.eval(condition) != true {
            assert!(began.elapsed() < DEADLINE, "not {condition} in {:?}", self.texts("body"));
            thread::sleep(Duration::from_millis(50));
        }
    }

    /// Taps the middle of an element with a finger.
    pub fn tap(&mut self, selector: &str) {
        let place = self.eval(&format!(
            "{{ const it = document.querySelector({}); it.scrollIntoView({{block: 'center'}});
               const box = it.getBoundingClientRect();
               ({{x: box.x + box.width / 2, y: box.y + box.height / 2}}) }}",
            json!(selector)
        ));
        for (kind, points) in [("touchStart", json!([place])), ("touchEnd", json!([]))] {
            self.call("Input.dispatchTouchEvent", json!({"type": kind, "touchPoints": points}));
        }
    }

    /// Types `text` into a field, and submits its form.
    pub fn submit(&mut self, field: &str, text: &str) {
        let (field, text) = (json!(field), json!(text));
        self.eval(&format!(
            "Object.assign(document.querySelector({field}), {{value: {text}}}).form.requestSubmit()"
        ));
    }

    #[track_caller]
    fn call(&mut self, method: &str, parameters: Value) -> Value {
        const GONE: &str = "chromium answers: it is on the PATH, or in TEST_CHROMIUM";
        self.calls += 1;
        let mut call = json!({"id": self.calls, "method": method, "params": parameters});
        self.session.iter().for_each(|session| call["sessionId"] = session.clone());
        self.child.stdin.as_ref().unwrap().write_all(format!("{call}\0").as_bytes()).expect(GONE);
        loop {
            let mut message = self.messages.recv_timeout(DEADLINE).expect(GONE);
            assert_ne!(message["method"], "Runtime.exceptionThrown", "{message:#}");
            if message["id"] == self.calls {
                assert!(message["error"].is_null(), "{call}: {message}");
                return message["result"].take();
            }
        }
    }
}

fn texts_of(selector: &str) -> String {
    format!(
        r"[...document.querySelectorAll({})].filter(it => it.checkVisibility())
            .map(it => (it.innerText ?? it.textContent).replace(/\s+/g, ' ').trim())",
        json!(selector)
    )
}

impl Drop for Browser {
    fn drop(&mut self) {
        // It ends its own children when its pipe closes, and then closes the other.
        drop(self.child.stdin.take());
        while self.messages.recv_timeout(DEADLINE).is_ok() {}
        drop(self.child.kill());
        drop(self.child.wait());
    }
}
