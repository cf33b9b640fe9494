// Every rule. operations.cpp gives each its name.
#pragma once

#include "rules/adagrad.h"
#include "rules/adam.h"
#include "rules/basic.h"
#include "rules/early_adam.h"
#include "rules/gradients.h"
#include "rules/lamb.h"
#include "rules/novograd.h"
#include "rules/sgd.h"
