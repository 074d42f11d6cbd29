//! Times the robust rules on 100 updates of the built-in `cnn`'s size. `benches/aggregators.py` puts Flower beside it.

use std::time::Instant;

use fedmpi::federation::stages::aggregators::{Defence, registry};
use fedmpi::settings::Choice;
use tch::Tensor;

fn main() -> anyhow::Result<()> {
    fedmpi::compute::prepare_process(std::thread::available_parallelism()?.get());
    let uplinks = Tensor::randn([100, 1_600_000], tch::kind::FLOAT_CPU);
    for kind in ["median", "trimmed_mean", "krum", "multi_krum", "geometric_median"] {
        let mut defence = Defence::new(&mut Choice::bare(kind), &registry())?.expect("the rule is robust");
        defence.fit(20, 100)?;
        let mut seconds = f64::INFINITY;
        for _ in 0..3 {
            let began = Instant::now();
            drop(defence.aggregate(&uplinks)?);
            seconds = seconds.min(began.elapsed().as_secs_f64());
        }
        println!("{kind} {seconds:.3}");
    }
    Ok(())
}
