#include "core/tuning_file.h"

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <sstream>
#include <vector>

namespace blockscale {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHeader = "blockscale tuning 1";
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr uintmax_t kMostBytes = 16 << 20;
constexpr size_t kFields = 4;

fs::path from_environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::string trimmed(const std::string& text) {
  constexpr std::string_view kBlanks = " \t\r";
  const size_t first = text.find_first_not_of(kBlanks);
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(kBlanks) + 1 - first);
}

/// It stops after one too many, so that a line of tabs takes no memory.
std::vector<std::string> fields_of(const std::string& line) {
  std::vector<std::string> fields;
  std::istringstream text(line);
  for (std::string field; fields.size() <= kFields && std::getline(text, field, '\t');)
    fields.push_back(trimmed(field));
  return fields;
}

bool is_printable(const std::string& field) {
  return !field.empty() && std::ranges::all_of(field, [](char c) { return c >= ' ' && c <= '~'; });
}

Winners parse(std::istream& text) {
  std::string line;
  const auto next_line = [&] {
    if (!std::getline(text, line)) return false;
    line = trimmed(line.substr(line.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0));
    return true;
  };
  int number = 1;
  while (next_line() && line.empty()) ++number;
  if (line != kHeader) return {.complaint = "its first line is not '" + std::string(kHeader) + "' in UTF-8"};
  Winners winners;
  for (++number; next_line(); ++number) {
    if (line.empty()) continue;
    const std::vector<std::string> fields = fields_of(line);
    if (fields.size() != kFields || !std::ranges::all_of(fields, is_printable))
      return {.complaint = "line " + std::to_string(number) + " is not a version, a device, a call and an algorithm"};
    if (text.eof()) return {.complaint = "line " + std::to_string(number) + " is cut short: it has no line break"};
    winners.algorithms[{fields[0], fields[1], fields[2]}] = fields[3];
  }
  return winners;
}

void require(bool has_succeeded) {
  if (!has_succeeded) throw std::system_error(errno, std::generic_category());
}

auto open_to_write(const fs::path& path) {
  std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path.c_str(), "we"), std::fclose);
  require(file != nullptr);
  return file;
}

}  // namespace

fs::path tuning_path() {
  constexpr std::string_view kName = "tuning.tsv";
  if (const fs::path own = from_environment("BLOCKSCALE_CACHE"); !own.empty()) return own / kName;
  if (const fs::path cache = from_environment("XDG_CACHE_HOME"); !cache.empty()) return cache / "blockscale" / kName;
  const fs::path home = from_environment("HOME");
  return home.empty() ? home : home / ".cache" / "blockscale" / kName;
}

Winners read_winners(const fs::path& path) {
  std::error_code error;
  if (!fs::exists(path, error)) return {};
  const uintmax_t bytes = fs::file_size(path, error);
  if (error) return {.complaint = "it cannot be read: " + error.message()};
  if (bytes > kMostBytes) return {.complaint = "it is larger than 16 MiB"};
  std::ifstream text(path);
  return text ? parse(text) : Winners{.complaint = "it cannot be opened"};
}

void store_winner(const fs::path& path, const TuningKey& key, std::string_view algorithm) {
  if (path.empty()) throw std::runtime_error("tune: BLOCKSCALE_CACHE or HOME must name a folder, got neither");
  try {
    fs::create_directories(path.parent_path());
    const auto lock = open_to_write(path.string() + ".lock");
    while (flock(fileno(lock.get()), LOCK_EX) != 0) require(errno == EINTR);

    Winners winners = read_winners(path);
    winners.algorithms[key] = algorithm;
    std::ostringstream lines;
    lines << kHeader << '\n';
    for (const auto& [at, name] : winners.algorithms)
      lines << at.version << '\t' << at.device << '\t' << at.call << '\t' << name << '\n';
    if (lines.view().size() > kMostBytes)
      throw std::runtime_error("tune: " + path.string() + " must stay within 16 MiB; delete it, or some of its lines");

    const fs::path draft = path.string() + ".new";
    const auto file = open_to_write(draft);
    require(std::fputs(lines.str().c_str(), file.get()) >= 0 && std::fflush(file.get()) == 0 &&
            fsync(fileno(file.get())) == 0);
    fs::rename(draft, path);
  } catch (const std::system_error& error) {
    throw std::runtime_error("tune: could not write " + path.string() + ": " + error.code().message() +
                             "; BLOCKSCALE_CACHE can name another folder");
  }
}

}  // namespace blockscale
