// Session, which runs any graph.
#include "bindings.h"
#include "samebits/onnx/lift.h"
#include "samebits/onnx/onnx.h"
#include "samebits/runtime/describe.h"
#include "samebits/runtime/session.h"

namespace samebits {

namespace {

nb::typed<nb::list, std::tuple<nb::str, nb::str, nb::str, std::vector<nb::str>, int>>
describe_nodes(const Session& session) {
  nb::list described;
  for (const Node& node : session.graph().nodes) {
    const NodeSummary summary = summarize(session.graph(), node);
    described.append(
        nb::make_tuple(node.op, text(node.name), summary.precision, summary.fused, summary.layers));
  }
  return described;
}

nb::typed<nb::list, std::tuple<nb::str, nb::str, nb::str>> describe_near_misses(
    const Session& session) {
  nb::list described;
  for (const NearMiss& miss : session.near_misses()) {
    described.append(nb::make_tuple(miss.pattern, text(miss.node), miss.reason));
  }
  return described;
}

// Each one's name, and its oldest and newest opsets.
nb::typed<nb::list, std::tuple<nb::str, int, int>> describe_operators() {
  nb::list described;
  for (const std::string& name : supported_operators()) {
    described.append(nb::make_tuple(name, oldest_opset_of(name), onnx::kNewestOpset));
  }
  return described;
}

void open_session(Session* self, LoadedModel& model, std::optional<int64_t> threads,
                  const std::optional<std::string>& backend) {
  const Kernels& kernels = backend_or_default(backend);
  const int64_t count = threads ? *threads : default_thread_count();
  const nb::gil_scoped_release released;
  new (self) Session(std::exchange(model.graph, {}), count, kernels);
}

std::vector<Tensor> run_session(Session& session, const std::vector<std::string>& names,
                                const Feeds& feeds, bool skip_padding, uint64_t seed) {
  return session.run(names, feeds, {.skip_padding = skip_padding, .seed = seed});
}

std::vector<double> time_nodes(Session& session, const Feeds& feeds) {
  std::vector<double> seconds(session.graph().nodes.size());
  session.run({}, feeds, {.node_seconds = &seconds});
  return seconds;
}

nb::typed<nb::list, std::pair<double, double>> describe_work(const Session& session,
                                                             const Feeds& feeds) {
  std::vector<Shape> shapes;
  for (const Tensor& input : check_feeds(session.graph(), feeds)) {
    shapes.push_back(input.shape());
  }
  nb::list described;
  for (const NodeWork& work : count_work(session.context(), session.graph(), shapes)) {
    described.append(nb::make_tuple(work.operations, work.bytes));
  }
  return described;
}

}  // namespace

void bind_models(nb::module_& module) {
  nb::class_<Session>(module, "Session")
      .def("__init__", open_session)
      .def("run", run_session, nb::arg("names"), nb::arg("feeds"), nb::arg("skip_padding"),
           nb::arg("seed") = 0, Released())
      .def("work", describe_work)
      .def_prop_ro("has_padding_mask", &Session::has_padding_mask)
      .def("time_nodes", time_nodes, Released())
      .def("inputs", [](Session& own) { return describe_ports(own.graph(), own.graph().inputs); })
      .def("outputs", [](Session& own) { return describe_ports(own.graph(), own.graph().outputs); })
      .def("nodes", describe_nodes)
      .def("near_misses", describe_near_misses)
      .def_prop_ro("backend", [](const Session& own) { return own.context().kernels.name; })
      .def_prop_ro("threads", [](const Session& own) { return own.context().pool.threads(); });
  module.def("supported_operators", describe_operators);
}

}  // namespace samebits
