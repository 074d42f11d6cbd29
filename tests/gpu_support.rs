//! A program of its own, since libtorch looks for its GPU half only once in a process.

#[test]
fn libtorchs_gpu_half_is_loaded_on_demand_and_found() {
    let is_loaded = || std::fs::read_to_string("/proc/self/maps").unwrap().contains("libtorch_cuda.so");
    assert!(!is_loaded());
    fedmpi::compute::load_gpu_support().unwrap();
    // A libtorch for CPUs has none.
    assert_eq!(tch::utils::has_cudart(), is_loaded());
}
