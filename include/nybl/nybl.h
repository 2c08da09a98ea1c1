#pragma once

#include "nybl/error.h"
#include "nybl/explain.h"
#include "nybl/feed_forward.h"
#include "nybl/gemm.h"
#include "nybl/info.h"
#include "nybl/options.h"
#include "nybl/pack.h"
#include "nybl/quantize.h"
#include "nybl/tensor.h"
#include "nybl/tuning.h"
