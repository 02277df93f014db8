//! Holds the manual to the program: each example must parse, and each link must lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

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
    let paths = docs.chain(["README.md", "CONTRIBUTING.md"].map(|name| root().join(name)));
    paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

/// Each element of a page that `is_wanted`, with the text inside it.
fn elements(page: &str, is_wanted: fn(&Tag<'_>) -> bool) -> Vec<(Tag<'_>, String)> {
    let (mut events, mut found) = (Parser::new_ext(page, Options::ENABLE_TABLES), Vec::new());
    while let Some(event) = events.next() {
        if let Event::Start(tag) = event
            && is_wanted(&tag)
        {
            let inside =
                events.by_ref().take_while(|event| *event != Event::End(TagEnd::from(tag.clone())));
            let text = inside.filter_map(|event| match event {
                Event::Text(text) | Event::Code(text) => Some(text.into_string()),
                _ => None,
            });
            let text = text.collect();
            found.push((tag, text));
        }
    }
    found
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
        // A diagram, or a line of a file that is not ours.
        "text" => Ok(()),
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
        for (tag, example) in elements(&text, |tag| matches!(tag, Tag::CodeBlock(_))) {
            let Tag::CodeBlock(CodeBlockKind::Fenced(language)) = tag else {
                panic!("{path:?}: this has no language:\n{example}")
            };
            parse(&language, &example)
                .unwrap_or_else(|error| panic!("{path:?}: {error}\n{example}"));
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
        heading.to_lowercase().matches(kept).collect::<String>().replace(' ', "-")
    };
    for (path, text) in pages() {
        for event in Parser::new_ext(&text, Options::ENABLE_TABLES) {
            let Event::Start(Tag::Link { dest_url: link, .. } | Tag::Image { dest_url: link, .. }) =
                event
            else {
                continue;
            };
            let (file, wanted) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = || {
                let page = fs::read_to_string(&target).unwrap();
                let headings = elements(&page, |tag| matches!(tag, Tag::Heading { .. }));
                headings.iter().any(|(_, heading)| anchor(heading) == wanted)
            };
            assert!(target.exists() && (wanted.is_empty() || has_heading()), "{path:?}: {link}");
        }
    }
}
