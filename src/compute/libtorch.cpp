// Forwards the libtorch calls that tch does not bind. Each returns null, or an error message for the caller to free.
// The Rust side is libtorch.rs.

#include <ATen/ATen.h>
#include <ATen/TensorIterator.h>
#include <ATen/record_function.h>
#include <c10/core/AutogradState.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/version.h>

#include "guarded.h"

using at::Tensor;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

namespace {

// A backward function written in Rust, and the output that it belongs to.
struct Closure : torch::CustomClassHolder {
  void* state;
  void (*call)(void* state, const Tensor* gradient, Tensor* const* input_gradients);
  void (*drop)(void* state);
  Tensor output;
  size_t inputs;
  ~Closure() override { drop(state); }
};

struct RustFunction : torch::autograd::Function<RustFunction> {
  static Tensor forward(AutogradContext* context, at::TensorList, c10::intrusive_ptr<Closure> closure) {
    context->saved_data["closure"] = c10::IValue::make_capsule(closure);
    return std::move(closure->output);
  }

  static variable_list backward(AutogradContext* context, variable_list gradients) {
    auto capsule = context->saved_data["closure"].toCapsule();
    auto closure = static_cast<Closure*>(capsule.get());
    variable_list input_gradients(closure->inputs + 1);
    std::vector<Tensor*> places;
    for (auto& input_gradient : input_gradients) places.push_back(&input_gradient);
    closure->call(closure->state, &gradients[0], places.data());
    return input_gradients;
  }
};

struct RustAllocator : c10::Allocator {
  void* (*take)(size_t bytes);
  c10::DeleterFnPtr release;

  c10::DataPtr allocate(size_t bytes) override {
    void* memory = take(bytes);
    TORCH_CHECK(memory, "out of memory: cannot allocate ", bytes, " bytes");
    return {memory, memory, release, at::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
};

}  // namespace

extern "C" {

char* fedmpi_attach_backward(Tensor* output, const Tensor* const* inputs, size_t count, void* state,
                             void (*call)(void*, const Tensor*, Tensor* const*), void (*drop)(void*)) {
  return guarded([&] {
    auto closure = c10::make_intrusive<Closure>();
    closure->state = state;
    closure->call = call;
    closure->drop = drop;
    closure->output = output->detach();
    closure->inputs = count;
    variable_list tensors;
    for (size_t i = 0; i < count; i++) tensors.push_back(*inputs[i]);
    *output = RustFunction::apply(at::TensorList(tensors), closure);
  });
}

void fedmpi_assign(Tensor* target, const Tensor* source) { *target = *source; }

char* fedmpi_backward(const Tensor* output, const Tensor* gradient) {
  // Rust closures must run on the thread that made them.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  return guarded([&] { output->backward(*gradient); });
}

char* fedmpi_add_scaled(const Tensor* target, const Tensor* other, double scale) {
  return guarded([&] { target->add_(*other, scale); });
}

char* fedmpi_leaky_relu(Tensor* output, const Tensor* input, double slope) {
  return guarded([&] { *output = at::leaky_relu(*input, slope); });
}

char* fedmpi_sgd(const Tensor* values, const Tensor* gradient, const Tensor* velocity, double lr, double momentum,
                 double decay, bool nesterov) {
  return guarded([&] {
    auto velocities = velocity ? at::TensorList(*velocity) : at::TensorList();
    at::_fused_sgd_(*values, *gradient, velocities, decay, momentum, lr, 0, nesterov, false, false);
  });
}

char* fedmpi_adamw(const Tensor* values, const Tensor* gradient, const Tensor* mean, const Tensor* square,
                   const Tensor* step, double lr, double beta1, double beta2, double decay, double epsilon) {
  return guarded([&] {
    at::_fused_adamw_(*values, *gradient, *mean, *square, {}, *step, lr, beta1, beta2, decay, epsilon, false, false);
  });
}

// at::parallel_for is a template that would need our own OpenMP; an iterator reaches the pool that libtorch has.
char* fedmpi_parallel_for(int64_t count, const void* state, void (*call)(const void*, int64_t)) {
  return guarded([&] {
    auto indices = at::arange(count, at::kLong);
    auto each = [&](char** data, const int64_t* strides, int64_t length) {
      for (int64_t i = 0; i < length; i++) call(state, *reinterpret_cast<int64_t*>(data[0] + i * strides[0]));
    };
    at::TensorIteratorConfig().add_const_input(indices).build().for_each(each, 1);
  });
}

void fedmpi_set_allocator(void* (*take)(size_t), void (*release)(void*)) {
  auto allocator = new RustAllocator;
  allocator->take = take;
  allocator->release = release;
  c10::SetCPUAllocator(allocator);
}

char* fedmpi_borrow_bytes(Tensor* tensor, void* bytes, int64_t length, void* owner, void (*release)(void*)) {
  return guarded([&] { *tensor = at::from_blob(bytes, {length}, [=](void*) { release(owner); }, at::kByte); });
}

const char* fedmpi_libtorch_version() { return TORCH_VERSION; }

char* fedmpi_pin(Tensor* tensor) {
  return guarded([&] { *tensor = tensor->pin_memory(); });
}

// Calls `work`, and within it `enter` and `leave` around each operator of this thread.
void fedmpi_observe(void* state, void (*work)(void*), void (*enter)(const char*), void (*leave)()) {
  static auto on_entry = enter;
  static auto on_exit = leave;
  auto callback = at::RecordFunctionCallback(
      [](const at::RecordFunction& call) { return on_entry(call.name()), std::unique_ptr<at::ObserverContext>(); },
      [](const at::RecordFunction&, at::ObserverContext*) { on_exit(); });
  auto handle = at::addThreadLocalCallback(callback.scopes({at::RecordScope::FUNCTION}));
  work(state);
  at::removeCallback(handle);
}

char* fedmpi_forbid_tf32() {
  return guarded([] { at::globalContext().setAllowTF32CuDNN(false); });
}
}
