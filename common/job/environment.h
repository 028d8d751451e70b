// Whose environment variables a job gets.
#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "ballast/v1/records.pb.h"

namespace ballast {

using Environment = std::map<std::string, std::string>;

Environment OwnEnvironment();
Environment FromProto(const v1::Environment& environment);
v1::Environment ToProto(const Environment& environment);
// Each as NAME=VALUE.
std::vector<std::string> EntriesOf(const Environment& environment);

// As it was before ./dev changed it, except that ./dev's programs come last on PATH.
Environment WithoutDev(Environment environment);

// Less what gives access to buckets, which is the agent's and no job's.
Environment WithoutBucketSecrets(Environment environment);

// Whether it decides how the Hugging Face hub is reached, or where its files go.
bool IsHubSetting(std::string_view name);
// Likewise for MLflow and W&B.
bool IsTrackerSetting(std::string_view name);

}  // namespace ballast
