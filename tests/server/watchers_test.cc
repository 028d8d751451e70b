#include "server/core/watchers.h"

#include "absl/time/clock.h"
#include "tests/support.h"

namespace ballast {
namespace {

TEST(Watchers, OneUserCannotTakeEveryPlace) {
  Watchers watchers;
  std::vector<std::unique_ptr<Watchers::Watcher>> held;
  held.reserve(Watchers::kMostForOneUser);
  for (int i = 0; i < Watchers::kMostForOneUser; ++i)
    held.push_back(watchers.Add("job", "ann", {}).value());
  EXPECT_TRUE(absl::IsResourceExhausted(watchers.Add("job", "ann", {}).status()));
  EXPECT_TRUE(watchers.Add("job", "bob", {}).ok());
  held.pop_back();
  EXPECT_TRUE(watchers.Add("job", "ann", {}).ok());
}

TEST(Watchers, EachWakesForItsOwnJobAndOnlyAStalledOneIsDropped) {
  Watchers watchers;
  int drops = 0;
  const auto watcher = watchers.Add("mine", "ann", [&] { ++drops; }).value();
  EXPECT_TRUE(watcher->Await(absl::ZeroDuration()));
  watchers.Wake({"other"});
  EXPECT_FALSE(watcher->Await(absl::ZeroDuration()));
  watchers.Wake({"mine"});
  EXPECT_TRUE(watcher->Await(absl::ZeroDuration()));

  const absl::Time late = absl::Now() + (2 * Watchers::kLongestWrite);
  watchers.DropStalled(late);
  EXPECT_EQ(drops, 0);
  watcher->Write([&] {
    watchers.DropStalled(late);
    return true;
  });
  EXPECT_EQ(drops, 1);
}

}  // namespace
}  // namespace ballast
