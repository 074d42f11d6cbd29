//! The built-in models' grouped layers against the same networks in plain libtorch.

use fedmpi::compute::{Plain, Replicas, Seed, backward};
use fedmpi::model::{Head, ImageFormat, Model, ModelSettings, Pass, Spread, Stage};
use tch::{Device, Tensor};

fn check(name: &str, plain: fn(&Tensor, &[Tensor]) -> Tensor) {
    let mut settings: ModelSettings = serde_json::from_value(serde_json::json!({"name": name})).unwrap();
    let source = settings.resolve().unwrap();
    let format = ImageFormat { shape: [3, 17, 20], ..ImageFormat::default() };
    let model = Model::new(&settings, &source, Head::Example(vec![String::new(); 5]), Some(&format), Seed(0)).unwrap();
    let (start, frozen) =
        (model.starting_values().unwrap(), model.frozen_weights(&Spread::new(&model, &[Device::Cpu]), None).unwrap());
    let replicas = Replicas::new(&model.layout, &frozen, &start, 3, None);
    tch::manual_seed(0);
    replicas.values().shallow_clone().copy_(&(replicas.values() + replicas.values().randn_like() * 0.02));

    let (active, images) = (replicas.first(3), Tensor::randn([3, 4, 3, 17, 20], tch::kind::FLOAT_CPU));
    let pass = Pass::plain(&active, Device::Cpu);
    let scores = model.head.forward(&model.body.forward(&images, &pass), &pass);
    let score_gradient = scores.randn_like();
    backward(&scores, &score_gradient);
    let values = &active.values().copy();
    active.descend(0.5);
    let gradients = active.gradients();
    assert!(active.values().allclose(&(values - gradients * 0.5), 1e-5, 1e-6, false));
    // A pass with no way back has kernels of its own.
    let last = Plain::new(&model.layout, &frozen, &values.get(2));
    let pass = Pass { weights: &last, ..pass };
    assert!(model.head.forward(&model.body.forward(&images.narrow(0, 2, 1), &pass), &pass).allclose(
        &scores.get(2),
        1e-4,
        1e-5,
        false
    ));
    for client in 0..3 {
        let own = |flat: &Tensor| {
            Vec::from_iter(model.layout.views(flat, None).into_iter().flatten().map(|view| view.get(client).copy()))
        };
        let weights = Vec::from_iter(own(values).iter().map(|weight| weight.set_requires_grad(true)));
        let expected = plain(&images.get(client), &weights);
        assert!(scores.get(client).allclose(&expected, 1e-4, 1e-5, false));
        backward(&expected, &score_gradient.get(client));
        assert!(own(gradients).iter().zip(&weights).all(|(found, weight)| found.allclose(
            &weight.grad(),
            1e-4,
            1e-5,
            false
        )));
    }
}

#[test]
fn mlp_matches() {
    check("mlp", |x, w| {
        x.flatten(1, 3).linear(&w[0], Some(&w[1])).relu().linear(&w[2], Some(&w[3])).relu().linear(&w[4], Some(&w[5]))
    });
}

#[test]
fn cnn_matches_under_both_its_names() {
    let plain = |x: &Tensor, w: &[Tensor]| {
        let x = x
            .conv2d(&w[0], Some(&w[1]), 1, 0, 1, 1)
            .relu()
            .conv2d(&w[2], Some(&w[3]), 1, 0, 1, 1)
            .relu()
            .max_pool2d_default(2);
        x.flatten(1, 3).linear(&w[4], Some(&w[5])).relu().linear(&w[6], Some(&w[7]))
    };
    check("cnn", plain);
    check("cnn_fashion", plain);
}

#[test]
fn cnn_mnist_and_lenet_match() {
    fn features(x: &Tensor, w: &[Tensor], padding: i64) -> Tensor {
        let layer =
            |x: &Tensor, at: usize| x.conv2d(&w[at], Some(&w[at + 1]), 1, padding, 1, 1).relu().max_pool2d_default(2);
        layer(&layer(x, 0), 2).flatten(1, 3).linear(&w[4], Some(&w[5]))
    }
    check("cnn_mnist", |x, w| features(x, w, 2));
    check("lenet", |x, w| features(x, w, 0).relu().linear(&w[6], Some(&w[7])).relu().linear(&w[8], Some(&w[9])));
}

#[test]
fn sizes_are_those_of_decomfls_models() {
    let classes = || Head::Example(vec![String::new(); 10]);
    for (name, head, shape, values) in [
        ("cnn_mnist", classes(), Some([1, 28, 28]), 28_938),
        ("cnn_fashion", classes(), Some([1, 28, 28]), 1_199_882),
        ("lenet", classes(), Some([3, 32, 32]), 62_006),
        // Those of torchvision, and with projections as shortcuts those of He et al.
        ("resnet18", Head::Example(vec![String::new(); 1000]), Some([3, 224, 224]), 11_689_512),
        ("resnet34", Head::Example(vec![String::new(); 1000]), Some([3, 224, 224]), 21_797_672),
        ("resnet50", Head::Example(vec![String::new(); 1000]), Some([3, 224, 224]), 25_557_032),
        ("resnet20", classes(), Some([3, 32, 32]), 272_474),
        ("resnet56", classes(), Some([3, 32, 32]), 855_770),
        ("yolov5", Head::Boxes(vec![String::new(); 80]), Some([3, 640, 640]), 7_468_157),
        ("char_lstm", Head::NextToken, None, 819_920),
    ] {
        let mut settings = ModelSettings { name: name.into(), ..ModelSettings::default() };
        let (source, format) =
            (settings.resolve().unwrap(), shape.map(|shape| ImageFormat { shape, ..ImageFormat::default() }));
        assert_eq!(
            Model::new(&settings, &source, head, format.as_ref(), Seed(0)).unwrap().layout.trainable_values(),
            values
        );
    }
}
