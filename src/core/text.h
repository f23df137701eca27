// Pieces of messages.
#pragma once

#include <functional>
#include <string>

namespace blockscale {

/// The `name` of each item, with commas between them.
template <class Items, class Name = std::identity>
std::string comma_list(const Items& items, Name name = {}) {
  std::string text;
  for (const auto& item : items) text.append(text.empty() ? "" : ", ").append(std::invoke(name, item));
  return text;
}

/// 86 is "8.6".
inline std::string capability_text(int capability) {
  return std::to_string(capability / 10) + "." + std::to_string(capability % 10);
}

}  // namespace blockscale
