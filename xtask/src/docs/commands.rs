//! Each command and flag that the manual names exists, and the page of settings names them all.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use clap::CommandFactory;
use pulldown_cmark::Event;

use super::page::Page;
use crate::shell;

const SETTINGS: &str = "docs/reference/settings.md";
/// The manual's names for programs that call `flockstep::main`. The first has every flag.
const TRAINERS: [&str; 4] = ["flockstep", "digits", "gpt", "trainer"];
const LAUNCHERS: [&str; 3] = ["srun", "mpirun", "torchrun"];

/// The flags of each command, such as `flockstep checkpoint list` or `xtask test`.
pub(super) struct Commands(BTreeMap<String, BTreeSet<String>>);

impl Commands {
    /// This program's commands, and those in every `--help` of the programs in `folder`.
    pub(super) fn ask(folder: &Path) -> Result<Self> {
        let mut commands = Self(BTreeMap::from([("xtask".into(), ["--help".into()].into())]));
        for task in crate::Task::command().get_subcommands() {
            let flags = task.get_arguments().filter_map(clap::Arg::get_long).chain(["help"]);
            let flags = flags.map(|name| format!("--{name}")).collect();
            commands.0.insert(format!("xtask {}", task.get_name()), flags);
        }
        // These two pass their flags on.
        commands.add("xtask sim", &folder.join("flockstep-sim"), &[])?;
        commands.add("xtask chaos", &folder.join("chaos"), &[])?;
        commands.add("flockstep", &folder.join("flockstep"), &[])?;
        Ok(commands)
    }

    fn add(&mut self, name: &str, program: &Path, words: &[&str]) -> Result<()> {
        let help = shell::output(Command::new(program).args(words).arg("--help"))?;
        // A description that goes on in the next line is indented further.
        let entries = || help.lines().filter(|line| !line.starts_with("       "));
        let flags = entries().filter(|line| line.trim_start().starts_with('-'));
        let flags = flags.flat_map(|line| line.split_whitespace().take(2).filter_map(flag));
        self.0.insert(name.into(), flags.map(str::to_owned).collect());

        let listed = entries().skip_while(|line| *line != "Commands:").skip(1);
        for word in listed.map_while(|line| line.split_whitespace().next()) {
            if word != "help" {
                self.add(&format!("{name} {word}"), program, &[words, &[word]].concat())?;
            }
        }
        Ok(())
    }

    pub(super) fn check(&self, page: &Page) -> Vec<String> {
        let spans = Vec::from_iter(page.events().filter_map(|event| match event {
            Event::Code(span) => Some(span.into_string()),
            _ => None,
        }));
        let mut problems = Vec::new();
        for span in &spans {
            problems.extend(self.check_span(span).map(|it| format!("{}: {it}", page.name)));
        }
        for block in page.blocks.iter().filter(|block| block.language == "sh") {
            let script = block.text.replace("\\\n", " ");
            let lines = script.lines().map(|line| line.split('#').next().unwrap_or(line));
            let wrong = lines.flat_map(|line| line.split([';', '&', '|']));
            let wrong = wrong.filter_map(|command| self.check_command(command));
            problems.extend(wrong.map(|it| format!("{}: {it}", block.place)));
        }
        if page.name == SETTINGS {
            let words = spans.iter().flat_map(|span| span.split_whitespace());
            let named = BTreeSet::from_iter(words.filter_map(flag));
            let ours = self.0.iter().filter(|(name, _)| name.starts_with("flockstep"));
            let all = BTreeSet::from_iter(ours.flat_map(|(_, flags)| flags).map(String::as_str));
            problems
                .extend(all.difference(&named).map(|it| format!("{SETTINGS}: {it} is missing")));
        }
        problems
    }

    /// Prose may leave out the program, or the whole command, in front of a flag.
    fn check_span(&self, span: &str) -> Option<String> {
        let first = span.split_whitespace().next()?;
        if flag(first).is_some() {
            let known = |name: &&str| self.0.values().any(|flags| flags.contains(*name));
            let unknown = span.split_whitespace().filter_map(flag).find(|name| !known(name))?;
            Some(format!("no command has {unknown}; if it is another program's, name that too"))
        } else if span.contains(" --") && self.0.contains_key(&format!("flockstep {first}")) {
            self.check_command(&format!("flockstep {span}"))
        } else {
            self.check_command(span)
        }
    }

    fn check_command(&self, command: &str) -> Option<String> {
        let words = Vec::from_iter(command.split_whitespace().skip_while(|it| it.contains('=')));
        let is_trainer = |word: &&str| TRAINERS.contains(&word.rsplit('/').next().unwrap_or(word));
        let (mut name, arguments) = match &words[..] {
            ["cargo", "xtask", rest @ ..] => ("xtask".to_owned(), rest),
            ["cargo", "run", rest @ ..]
                if rest.iter().any(is_trainer) && !rest.contains(&"--bin") =>
            {
                ("flockstep".into(), &rest[rest.iter().position(|word| *word == "--")? + 1..])
            }
            [launcher, rest @ ..] if LAUNCHERS.contains(launcher) => {
                ("flockstep".into(), &rest[rest.iter().position(is_trainer)? + 1..])
            }
            [program, rest @ ..] if is_trainer(program) => ("flockstep".into(), rest),
            _ => return None,
        };
        for word in arguments.iter().take_while(|word| word.starts_with(char::is_lowercase)) {
            let parent = format!("{name} ");
            if self.0.keys().any(|other| other.starts_with(&parent)) {
                name = parent + word;
            }
        }
        let Some(flags) = self.0.get(&name) else { return Some(format!("there is no `{name}`")) };
        let unknown = arguments.iter().copied().filter_map(flag).find(|it| !flags.contains(*it))?;
        Some(format!("`{name}` has no {unknown}"))
    }
}

/// The long flag that `word` starts with.
fn flag(word: &str) -> Option<&str> {
    let name = word.split(|letter: char| !letter.is_alphanumeric() && letter != '-').next()?;
    (name.len() > 2 && name.starts_with("--")).then_some(name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_commands_and_flags_are_named_and_so_are_undocumented_ones() {
        let commands = [
            ("flockstep", &[][..]),
            ("flockstep run", &["--steps", "--seed"]),
            ("xtask", &[]),
            ("xtask test", &["--gpu"]),
        ];
        let owned = |flags: &[&str]| flags.iter().copied().map(str::to_owned).collect();
        let commands = Commands(commands.map(|(name, flags)| (name.into(), owned(flags))).into());
        let text = "`--steps N` `--a` `run --b` `mpirun --mca` `cargo xtask test --gpu`
```sh skip=needs-Slurm
A=b srun -n 2 flockstep run --steps=1 \\
  --c # --d
cargo run --release -p digits -- run --steps 1 & target/release/digits walk --steps 1
cargo xtask test --steps
```";
        let root = tempfile::tempdir().unwrap();
        let expected = [
            "docs/reference/settings.md: no command has --a; if it is another program's, name that too",
            "docs/reference/settings.md: `flockstep run` has no --b",
            "docs/reference/settings.md:2: `flockstep run` has no --c",
            "docs/reference/settings.md:2: there is no `flockstep walk`",
            "docs/reference/settings.md:2: `xtask test` has no --steps",
            "docs/reference/settings.md: --seed is missing",
        ];
        assert_eq!(commands.check(&Page::of(root.path(), SETTINGS, text)), expected);
    }
}
