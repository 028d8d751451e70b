#pragma once

#include "ballast/v1/agent.grpc.pb.h"
#include "ballast/v1/coordinator.grpc.pb.h"
#include "ballast/v1/keeper.pb.h"
#include "ballast/v1/peer.pb.h"
#include "ballast/v1/storage.grpc.pb.h"
#include "ballast/v1/store.pb.h"
#include "cmake/precompiled/messages.h"
#include "grpcpp/grpcpp.h"
