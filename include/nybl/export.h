#pragma once

// The library is built with hidden visibility, so this marks its whole binary interface.
#define NYBL_API __attribute__((visibility("default")))
