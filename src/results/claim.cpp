#include "results/claim.h"

#include <unistd.h>

#include <condition_variable>
#include <fstream>
#include <random>
#include <sstream>

#include "support/errors.h"
#include "support/file.h"

namespace dropcast {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::seconds kBeat{1};

/// Empty if the file has gone. Opening it anew makes a network file system look again.
std::string content_of(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

/// The same for all processes that can see one another in /proc.
std::string machine_name() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::error_code unknown;
  return digest_of(fmt::format("{} {} {} {}", host.data(), ::getuid(),
                               content_of("/proc/sys/kernel/random/boot_id"),
                               fs::read_symlink("/proc/self/ns/pid", unknown).string()));
}

/// The process's id and when it began, which no later one shares. Empty if it has ended.
std::string process_name(const std::string& id) {
  constexpr size_t kStartTime = 19;
  const std::string status = content_of("/proc/" + id + "/stat");
  std::istringstream rest(status.substr(status.rfind(')') + 1));
  const std::vector<std::string> fields(std::istream_iterator<std::string>(rest), {});
  return fields.size() <= kStartTime || fields[0] == "Z" ? "" : id + "-" + fields[kStartTime];
}

/// A claim is named lock.MACHINE.PROCESS.NUMBER.
bool is_alive(const fs::path& claim, double patience_s) {
  const std::string name = claim.filename();
  if (const std::string here = fmt::format("{}.{}.", Claim::kPrefix, machine_name());
      name.starts_with(here)) {
    const std::string process = name.substr(here.size(), name.rfind('.') - here.size());
    return process_name(process.substr(0, process.find('-'))) == process;
  }
  const std::string first = content_of(claim);
  const auto end =
      std::chrono::steady_clock::now() +
      std::max<std::chrono::duration<double>>(std::chrono::duration<double>(patience_s), 3 * kBeat);
  while (fs::exists(claim) && std::chrono::steady_clock::now() < end) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    if (const std::string now = content_of(claim); !now.empty() && now != first) return true;
  }
  return false;
}

}  // namespace

Claim::Claim(const fs::path& folder, double patience_s)
    : path_(folder / fmt::format("{}.{}.{}.{}", kPrefix, machine_name(),
                                 process_name(std::to_string(::getpid())),
                                 std::random_device()())) {
  File::update(path_).sync();
  heart_ = std::jthread([this](const std::stop_token& stop) { beat(stop); });
  try {
    for (const fs::path& other : std::vector<fs::path>(fs::directory_iterator(folder), {})) {
      if (other == path_ || !other.filename().string().starts_with(std::string(kPrefix) + "."))
        continue;
      if (is_alive(other, patience_s)) {
        refuse("another dropcast job is writing to {}. Wait for it, or choose another --out",
               folder.parent_path().string());
      }
      fs::remove(other);
    }
  } catch (const std::exception&) {
    release();
    throw;
  }
}

Claim::~Claim() { release(); }

bool Claim::holds() const { return std::ifstream(path_).is_open(); }

void Claim::beat(const std::stop_token& stop) const {
  std::mutex mutex;
  std::condition_variable_any wake;
  std::unique_lock lock(mutex);
  // Opened for reading too, a file that has been removed is not made again.
  for (int64_t count = 0; !stop.stop_requested(); ++count) {
    std::fstream(path_, std::ios::in | std::ios::out) << count;
    wake.wait_for(lock, stop, kBeat, [] { return false; });
  }
}

void Claim::release() noexcept {
  heart_ = {};
  std::error_code ignored;
  fs::remove(path_, ignored);
}

}  // namespace dropcast
