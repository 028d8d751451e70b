// A spec as a flat list of fields, and how two specs differ.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "ballast/v1/records.pb.h"

namespace ballast {

// Those that are set, by their paths. A value is written as in a job file.
std::map<std::string, std::string> FieldsOf(const v1::JobSpec& spec);

// By the fields' paths. They have no step.
std::vector<v1::Change> ChangesBetween(const v1::JobSpec& before, const v1::JobSpec& after);
// As "optimizer.learning_rate 0.001 -> 0.003".
std::string DescribeChange(const v1::Change& change);

// The fields that decide what a step computes from a given state and data.
v1::JobSpec StepSettingsOf(const v1::JobSpec& spec);
// `spec`, with those of another in place of its own.
v1::JobSpec WithStepSettings(v1::JobSpec spec, const v1::JobSpec& settings);

}  // namespace ballast
