#include "common/job/room_watch.h"

#include <algorithm>

namespace ballast {

bool RoomWatch::Look(int64_t room_bytes, absl::Time now) {
  since_ = room_bytes >= wanted_bytes_ ? std::min(since_, now) : absl::InfiniteFuture();
  return now - since_ >= patience_;
}

}  // namespace ballast
