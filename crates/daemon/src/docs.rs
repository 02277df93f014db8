//! Holds the manual to the program: each example must parse, and each link must lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::control::Request;
use crate::{cli, config};

/// What an example may assume of its host, with a stand-in that every host has.
const ASSUMED: [(&str, &str); 4] =
    [("\"kvm\"", "0"), ("\"adm\"", "0"), ("group=kvm", "group=0"), ("\"2-3\"", "0")];

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let docs = fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = docs.chain([root().join("README.md")]);
    paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

fn parse(language: &str, example: &str) -> anyhow::Result<()> {
    let example =
        ASSUMED.iter().fold(example.to_owned(), |text, (from, to)| text.replace(from, to));
    match language {
        "sh" => parse_shell(&example),
        "toml" => {
            let file = tempfile::NamedTempFile::new()?;
            fs::write(&file, example)?;
            config::read_file(file.path()).map(drop)
        }
        "json" => example
            .lines()
            .try_for_each(|line| Ok(serde_json::from_str::<Request>(line).map(drop)?)),
        // The library runs these as its doctests.
        "rust,no_run" if example.starts_with("use gangway_pmd") => Ok(()),
        "ini" => {
            let is_valid = |line: &str| match line.split_once('=') {
                Some((key, _)) if !key.starts_with('#') => key.chars().all(char::is_alphabetic),
                _ => line.is_empty() || line.starts_with(['#', '[']),
            };
            anyhow::ensure!(example.lines().all(is_valid), "this is no unit file");
            Ok(())
        }
        _ => anyhow::bail!("nothing here parses '{language}'"),
    }
}

fn parse_shell(script: &str) -> anyhow::Result<()> {
    anyhow::ensure!(Command::new("bash").args(["-nc", script]).status()?.success(), "bad syntax");
    for command in script.replace("\\\n", " ").split(['\n', '|', '(', ')', '&']) {
        let words = shlex::split(command).unwrap_or_default();
        let words: Vec<&str> = words.iter().map(String::as_str).collect();
        let (["sudo", "-u", _, words @ ..] | ["sudo", words @ ..] | words) = &words[..];
        if words.first() != Some(&"gangway") {
            continue;
        }
        let command = cli::parse(words.iter().map(Into::into)).map_err(anyhow::Error::msg)?;
        if let cli::Command::Add { kind, spec, .. } = command {
            config::Device::new(kind, config::Origin::Live, spec)?;
        }
    }
    Ok(())
}

#[test]
fn every_example_parses() {
    for (path, text) in pages() {
        for block in text.split("```").skip(1).step_by(2) {
            let (language, example) = block.split_once('\n').unwrap();
            parse(language, example).unwrap_or_else(|error| panic!("{path:?}: {error}\n{example}"));
        }
    }
    let shipped = fs::read_to_string(root().join("packaging/gangway.toml")).unwrap();
    let lines = shipped.lines().filter(|line| !line.starts_with("# "));
    let uncommented: Vec<_> = lines.map(|line| line.trim_start_matches('#')).collect();
    parse("toml", &uncommented.join("\n")).unwrap();

    for wrong in ["a $(sudo gangway args --vmm xen a)", "gangway add net sockte=a", "echo '"] {
        assert!(parse("sh", wrong).is_err(), "{wrong}");
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let kept = |letter: char| letter.is_alphanumeric() || " -_".contains(letter);
        heading.trim_start_matches(['#', ' ']).matches(kept).collect::<String>().replace(' ', "-")
    };
    for (path, text) in pages() {
        for link in text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap()) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = || {
                let page = fs::read_to_string(&target).unwrap().to_lowercase();
                page.lines().any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            assert!(target.exists() && (wanted.is_empty() || has_heading()), "{path:?}: {link}");
        }
    }
}
