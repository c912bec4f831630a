// Devices on other machines. The protocol has no authentication or encryption: use it only on a network that you trust.

#pragma once

#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

@TYPES@

@FUNCTIONS@

#ifdef __cplusplus
}
#endif
