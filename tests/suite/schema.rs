//! The schema and the reference page are current, and the command line explains itself.

use crate::common::{Scratch, assert_says, in_repository};
use fedmpi::run::schema;

#[test]
fn the_schema_and_the_reference_are_those_of_the_types() {
    let printed = Scratch::new().output(&["schema"]);
    let reference = schema::reference(&serde_json::from_str(&printed).unwrap());
    assert_eq!(
        Vec::from_iter(reference.lines().filter(|line| line.ends_with("|  |"))),
        [""; 0],
        "these need a doc comment"
    );
    for (name, text) in [("docs/experiment.schema.json", printed), ("docs/reference.md", reference)] {
        if std::env::var_os("FEDMPI_UPDATE").is_some() {
            std::fs::write(in_repository(name), &text).unwrap();
        }
        assert!(
            std::fs::read_to_string(in_repository(name)).unwrap() == text,
            "run this test with FEDMPI_UPDATE=1 to write {name}"
        );
    }
}

#[test]
fn every_command_has_examples_and_completes_in_a_shell() {
    let scratch = Scratch::new();
    let (help, script) = (scratch.output(&["--help"]), scratch.output(&["completions", "bash"]));
    let commands =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    let commands = Vec::from_iter(commands.filter(|command| *command != "help"));
    assert!(commands.contains(&"sweep"));
    for command in commands {
        assert_says(&scratch.output(&[command, "--help"]), "Examples:\n");
        assert_says(&script, &format!("fedmpi,{command})"));
    }
}
