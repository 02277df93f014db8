/* SPDX-License-Identifier: GPL-2.0 */
/* All that the kernel's cipher assembly needs of its headers. */
#define SYM_FUNC_START(name) .globl name; .type name, @function; name:
#define SYM_TYPED_FUNC_START SYM_FUNC_START
#define SYM_FUNC_END(name) .size name, . - name
#define RET ret
#define CONFIG_AS_VAES
#define CONFIG_AS_VPCLMULQDQ
