#include "samebits/calib/rule.h"

#include <charconv>

namespace samebits {

namespace {

template <typename AnyRule, typename Visit>
void for_each_field(AnyRule& rule, Visit visit) {
  visit("weight_qtype", rule.weight_format);
  visit("act_qtype", rule.act_format);
  visit("tile_size", rule.tile_size);
  visit("act_static_scale", rule.act_static_scale);
  visit("weight_calibration_method", rule.weight_method);
  visit("act_calibration_method", rule.act_method);
  visit("bwd_qtype", rule.bwd_format);
  visit("bwd_calibration_method", rule.bwd_method);
  visit("bwd_weight_grad_tile_size", rule.bwd_weight_grad_tile_size);
  visit("bwd_stochastic_rounding", rule.bwd_stochastic_rounding);
  visit("disable_channelwise_axes", rule.disable_channelwise_axes);
  visit("clip_gradients", rule.clip_gradients);
  visit("rotate", rule.rotate);
  visit("use_original_residuals", rule.use_original_residuals);
}

std::string field_text(const Format* format) {
  return format != nullptr ? std::string(format->name) : "";
}
std::string field_text(int64_t number) { return std::to_string(number); }
std::string field_text(bool flag) { return flag ? "1" : "0"; }
std::string field_text(const std::optional<bool>& flag) { return flag ? field_text(*flag) : ""; }
std::string field_text(const CalibrationMethod& method) {
  std::string text = method.text();
  std::erase(text, '\n');
  return text;
}

void read_field(std::string_view text, const Format*& format) {
  format = &format_named(text, "a rule's type", [](const Format& own) { return own.bits <= 8; });
}
void read_field(std::string_view text, int64_t& number) {
  if (std::from_chars(text.begin(), text.end(), number).ptr != text.end() || number < 0) {
    throw ValueError("a rule has '", text, "' where a count belongs");
  }
}
void read_field(std::string_view text, bool& flag) { flag = text == "1"; }
void read_field(std::string_view text, std::optional<bool>& flag) { flag = text == "1"; }
void read_field(std::string_view text, CalibrationMethod& method) {
  method = CalibrationMethod(text);
}

}  // namespace

bool is_rotated(const Rule& rule) {
  return rule.rotate.value_or(rule.weight_format != nullptr && rule.weight_format->is_trellis());
}

std::string rule_to_text(const Rule& rule) {
  std::string text;
  for_each_field(rule, [&](const char* name, const auto& field) {
    const std::string value = field_text(field);
    text += value.empty() ? "" : concat(name, '=', value, '\n');
  });
  return text;
}

Rule rule_from_text(std::string_view text) {
  Rule rule;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    const size_t equals = line.find('=');
    bool is_known = false;
    for_each_field(rule, [&](const char* name, auto& field) {
      if (equals != std::string_view::npos && line.substr(0, equals) == name) {
        read_field(line.substr(equals + 1), field);
        is_known = true;
      }
    });
    if (!is_known) {
      throw ValueError("a rule has the option '", line, "', which needs a later samebits");
    }
  }
  return rule;
}

}  // namespace samebits
