//! Compiles the libtorch calls that tch lacks, and links libtorch and MPI so that binaries start with no environment.

use std::path::PathBuf;

fn main() {
    let lib = PathBuf::from(std::env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's lib folder"));
    let include = lib.with_file_name("include");
    let sources = ["libtorch.cpp", "script.cpp", "guarded.h"].map(|name| format!("src/compute/{name}"));
    sources.iter().for_each(|path| println!("cargo:rerun-if-changed={path}"));
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .warnings(false)
        .includes([include.join("torch/csrc/api/include"), include])
        .files(&sources[..2])
        .compile("fedmpi_libtorch");

    // mpi-sys finds a site's MPI in the same way, but leaves no trace of where it is.
    let mpi = build_probe_mpi::probe().map(|mpi| mpi.lib_paths).unwrap_or_default();
    let folders = String::from_iter([lib].iter().chain(&mpi).map(|folder| format!(",-rpath,{}", folder.display())));
    // libtorch_cuda is left out, and is loaded from these folders by a process that finds a GPU.
    let argument = format!("-Wl{folders},-ltorch_cpu,-lc10");
    println!("cargo:rustc-link-arg={argument}");
    // Cargo passes no such argument on, so a program built on this library reads it from DEP_FEDMPI_LINK_ARG.
    println!("cargo:link_arg={argument}");
}
