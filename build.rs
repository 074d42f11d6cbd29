//! Compiles the libtorch calls that tch lacks, and links libtorch and MPI so that binaries start with no environment.

use std::path::PathBuf;

fn main() {
    let lib = PathBuf::from(std::env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's lib folder"));
    let include = lib.with_file_name("include");
    println!("cargo:rerun-if-changed=src/compute/libtorch.cpp");
    cc::Build::new()
        .cpp(true)
        .std("c++20")
        .warnings(false)
        .includes([include.join("torch/csrc/api/include"), include])
        .file("src/compute/libtorch.cpp")
        .compile("fedmpi_libtorch");

    // mpi-sys finds a site's MPI in the same way, but leaves no trace of where it is.
    let mpi = build_probe_mpi::probe().map(|mpi| mpi.lib_paths).unwrap_or_default();
    for folder in [lib].into_iter().chain(mpi) {
        println!("cargo:rustc-link-arg=-Wl,-rpath,{}", folder.display());
    }
    // No symbol of libtorch_cuda is used, so the linker would drop it, and with it every GPU.
    println!("cargo:rustc-link-arg=-Wl,--no-as-needed,-ltorch,-ltorch_cpu,-lc10");
}
