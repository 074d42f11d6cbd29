// Forwards the calls on a TorchScript module. tch's own cannot list a module's buffers. The Rust side is script.rs.

#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/csrc/jit/serialization/import.h>

#include "guarded.h"

using at::Tensor;
using torch::jit::Module;

extern "C" {

char* fedmpi_script_load(const char* path, Module** module, size_t* inputs) {
  return guarded([&] {
    *module = new Module(torch::jit::load(std::string(path), at::kCPU));
    *inputs = (*module)->get_method("forward").num_inputs() - 1;
  });
}

void fedmpi_script_free(Module* module) { delete module; }

void fedmpi_script_list(const Module* module, bool buffers, void* state, void (*visit)(void*, const char*, const Tensor*)) {
  if (buffers) {
    for (const auto& item : module->named_buffers()) visit(state, item.name.c_str(), &item.value);
  } else {
    for (const auto& item : module->named_parameters()) visit(state, item.name.c_str(), &item.value);
  }
}

char* fedmpi_script_run(Module* module, bool training, const Tensor* const* inputs, size_t count, Tensor* output) {
  return guarded([&] {
    // The optimiser changes a graph after its first calls, so a resumed run would round differently.
    torch::jit::setGraphExecutorOptimize(false);
    module->train(training);
    std::vector<c10::IValue> arguments;
    for (size_t i = 0; i < count; i++) arguments.push_back(*inputs[i]);
    auto result = module->forward(arguments);
    *output = (result.isTuple() ? result.toTupleRef().elements().at(0) : result).toTensor();
  });
}

char* fedmpi_script_save(Module* module, const char* path) {
  return guarded([&] {
    module->eval();
    module->save(std::string(path));
  });
}
}
