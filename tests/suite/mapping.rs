//! GPU mappings, as far as they can be followed without a GPU.

use std::collections::BTreeMap;
use std::fs;

use crate::common::{Scratch, assert_says, in_repository, only_error, said};

/// Each rank's line, as words.
fn topology(file: &str, key: &str) -> Vec<Vec<String>> {
    let file = in_repository("gpu_mapping").join(file);
    let arguments = ["topology", "--gpu_mapping_file", file.to_str().unwrap(), "--gpu_mapping_key", key];
    let output = Scratch::new().command(1, &arguments).output().unwrap();
    assert!(output.status.success(), "{}", said(&output));
    said(&output).lines().map(|line| line.split_whitespace().map(String::from).collect()).collect()
}

#[test]
fn topology_prints_a_line_a_rank() {
    let expected = [["0", "workstation", "cuda:0"], ["1", "workstation", "cuda:0"], ["2", "workstation", "cuda:1"]];
    assert_eq!(topology("workstation.yaml", "two_gpus"), expected);
}

#[test]
fn the_shipped_host_files_fit_their_mappings() {
    for (hosts, file, key) in [
        ("one_node", "one_node.yaml", "mapping_default"),
        ("one_node", "shared_gpus.yaml", "two_a_gpu"),
        ("two_nodes", "several_nodes.yaml", "mapping_default"),
        ("four_nodes", "several_nodes.yaml", "four_nodes"),
    ] {
        let mut ranks = BTreeMap::new();
        topology(file, key).iter().for_each(|line| *ranks.entry(line[1].clone()).or_insert(0) += 1);
        let expected: String = ranks.iter().map(|(host, count)| format!("{host} slots={count}\n")).collect();
        assert_eq!(
            fs::read_to_string(in_repository("hostfiles").join(hosts)).unwrap().split_once('\n').unwrap().1,
            expected
        );
    }
}

#[test]
fn a_host_file_is_written_and_checked() {
    let scratch = Scratch::new();
    scratch.write("gpu_mapping.yaml", "mapping_default: {b: [2, 1], idle: [0], a: [0, 1]}\nlabels: {Tesla V100: [1]}");
    scratch.finish("", scratch.command(1, &["topology", "--write-hostfile", "hosts", "--hostfile-format", "mpich"]));
    assert_eq!(fs::read_to_string(scratch.path("hosts")).unwrap(), "b:3\na:1\n");
    assert_says(
        &scratch.finish("", scratch.command(1, &["topology", "--check-hostfile", "hosts"])).said,
        "hosts fits the mapping",
    );
    scratch.write("hosts", "b slots=2\r\na slots=1");
    assert_says(&only_error(scratch.command(1, &["topology", "--check-hostfile", "hosts"])), "hosts: it has 3 slots");
    assert_says(
        &only_error(scratch.command(1, &["topology", "--gpu-mapping-key", "labels", "--write-hostfile", "hosts"])),
        "only a label",
    );
}

#[test]
fn a_mapping_is_checked_before_any_data_is_read() {
    let scratch = Scratch::new();
    scratch.write("gpu_mapping.yaml", "\u{feff}three:\r\n  host1: [2, 1]\r\n");
    let error = |ranks, flags: &[&str]| only_error(scratch.command(ranks, &[&["run", "absent.yaml"], flags].concat()));
    assert_says(
        &error(2, &["--gpu-mapping-key", "three", "--device", "cpu"]),
        "gpu_mapping.yaml: `three` places 3 ranks, but the job has 2",
    );
    assert_says(&error(3, &["--gpu-mapping-key", "three"]), "it sees 0 GPUs; pass --device cpu");
    assert_says(
        &error(1, &["--gpu-mapping-file", "gpu_mapping.yaml"]),
        "no key `mapping_default`; set --gpu-mapping-key to one of: three (3 ranks)",
    );
    assert_says(&error(1, &["--gpu_num_per_server", "4"]), "it sees 0 GPUs");
    assert_says(&error(1, &["--device", "cuda"]), "it sees 0 GPUs");
}

#[test]
fn a_mapped_job_runs_on_the_cpu_when_told_to() {
    let scratch = Scratch::new();
    let mut command = scratch.run_command("run", &scratch.image_experiment("mlp"), 3, &[]);
    command
        .args(["--device", "cpu", "--gpu-mapping-key", "two_gpus", "--gpu-mapping-file"])
        .arg(in_repository("gpu_mapping/workstation.yaml"));
    assert_eq!(scratch.finish("run", command).metrics().len(), 2);
}
