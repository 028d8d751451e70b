// Included first in sanitized builds; CMakeLists.txt says why.
#pragma once
#pragma clang system_header

#undef __SANITIZE_ADDRESS__
#undef __SANITIZE_THREAD__
#undef __has_feature
#define __has_feature(name) BALLAST_HAS_##name
#define BALLAST_HAS_cxx_exceptions 1
#define BALLAST_HAS_cxx_rtti 1
