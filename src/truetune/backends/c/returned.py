"""The C that notes what a function returns. The compiler knows its type, whatever macros and templates hide it."""

import re

_QUIET = [  # the user's -Werror is meant for the user's code
    *("pragmas", "unknown-warning-option", "pedantic", "double-promotion", "bad-function-cast", "useless-cast"),
    *("padded", "aggregate-return", "declaration-after-statement", "long-long", "effc++", "cast-qual"),
    *("old-style-cast", "zero-as-null-pointer-constant", "unused-macros"),
]
DECLARATIONS = "".join(f'#pragma GCC diagnostic ignored "-W{name}"\n' for name in _QUIET)
DECLARATIONS += r"""
struct truetune_result {
  int truetune_kind, truetune_size;
  double truetune_real, truetune_imaginary;
  unsigned long long truetune_bits;
};
#ifdef __cplusplus
template <int> struct truetune_tag {};
#define TRUETUNE_NOTE(truetune_number) \
  template <class truetune_type> \
  static void truetune_note(const truetune_type &truetune_v, truetune_result &truetune_r, truetune_tag<truetune_number>)
TRUETUNE_NOTE(1) {
  truetune_r.truetune_real = (double)truetune_v, truetune_r.truetune_bits = (unsigned long long)truetune_v;
}
TRUETUNE_NOTE(5) { truetune_r.truetune_bits = (unsigned long long)truetune_v; }
TRUETUNE_NOTE(8) { truetune_r.truetune_real = (double)truetune_v; }
TRUETUNE_NOTE(9) {
  truetune_r.truetune_real = (double)__real__ truetune_v, truetune_r.truetune_imaginary = (double)__imag__ truetune_v;
}
template <template <class> class truetune_pair, class truetune_part>  // such as std::complex
static void truetune_note(const truetune_pair<truetune_part> &truetune_v, truetune_result &truetune_r,
                          truetune_tag<12>, decltype(abs(conj(truetune_v))) * = 0) {
  const truetune_part *truetune_parts = (const truetune_part *)(const void *)&truetune_v;
  if (sizeof truetune_v != 2 * sizeof *truetune_parts) return;
  truetune_r.truetune_kind = 9;
  truetune_r.truetune_real = (double)truetune_parts[0], truetune_r.truetune_imaginary = (double)truetune_parts[1];
}
template <class truetune_type, class truetune_other>
static void truetune_note(const truetune_type &, truetune_result &, truetune_other) {}
// After a call that returns nothing, the built-in comma applies.
template <class truetune_type> static void operator,(const truetune_type &truetune_v, truetune_result &truetune_r) {
  enum { truetune_class = __builtin_classify_type(*(truetune_type *)0) };
  const int truetune_kind = truetune_class > 0 && truetune_class < 5 ? 1 : (int)truetune_class;
  truetune_r.truetune_kind = truetune_kind, truetune_r.truetune_size = (int)sizeof truetune_v;
  truetune_note(truetune_v, truetune_r, truetune_tag<truetune_kind>());
}
#define TRUETUNE_KEEP(truetune_slot, ...) (void)((__VA_ARGS__), *(truetune_result *)truetune_slot);
#else
#define TRUETUNE_IF_KIND(truetune_low, truetune_high) __builtin_choose_expr( \
  __builtin_classify_type(truetune_v) >= truetune_low && __builtin_classify_type(truetune_v) <= truetune_high, \
  truetune_v, 0)
#define TRUETUNE_IS_VOID(truetune_call) __builtin_types_compatible_p(__typeof__(truetune_call), void)
#define TRUETUNE_OR_ZERO(truetune_call) \
  __builtin_choose_expr(TRUETUNE_IS_VOID(truetune_call), ((void)(truetune_call), 0), (truetune_call))
#define TRUETUNE_KEEP(truetune_slot, truetune_call) { \
  __typeof__(TRUETUNE_OR_ZERO(truetune_call)) truetune_v = TRUETUNE_OR_ZERO(truetune_call); \
  struct truetune_result *truetune_r = (struct truetune_result *)truetune_slot; \
  truetune_r->truetune_kind = TRUETUNE_IS_VOID(truetune_call) ? 0 : __builtin_classify_type(truetune_v); \
  truetune_r->truetune_size = (int)sizeof truetune_v; \
  truetune_r->truetune_real = (double)TRUETUNE_IF_KIND(1, 4) + (double)__real__ TRUETUNE_IF_KIND(8, 9); \
  truetune_r->truetune_imaginary = (double)__imag__ TRUETUNE_IF_KIND(9, 9); \
  truetune_r->truetune_bits = \
    (unsigned long long)TRUETUNE_IF_KIND(1, 4) + (unsigned long long)TRUETUNE_IF_KIND(5, 5); \
}
#endif
"""


def is_plainly_void(code: str, name: str) -> bool:
    """Return whether the source shows that a function returns nothing.

    >>> is_plainly_void("static void k(int n) {}", "k"), is_plainly_void("void *k(int n) {}", "k")
    (True, False)
    """
    before = re.findall(rf"(\w+|\S)\s*\b{re.escape(name)}\s*\(", code)
    return "void" in before and set(before) <= {"void", ";", "{", "}", ")", "else"}  # the others come before a call
