// No exception may reach Rust. This gives null, or an error message for the caller to free.

#include <c10/util/Exception.h>

#include <cstring>

template <class Call>
char* guarded(Call call) {
  try {
    call();
    return nullptr;
  } catch (const c10::Error& error) {
    return strdup(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return strdup(error.what());
  }
}
