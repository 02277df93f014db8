// SPDX-License-Identifier: GPL-2.0
/*
 * Runs a cipher driver's assembly under the trap flag. After each instruction, a mock host
 * inspects the shared buffer and rewrites all of it.
 *
 * Usage: steps LIBRARY DRIVER
 * Prints one verdict: safe, unsafe and why, absent from the library, or not run on this CPU.
 */
#include <dlfcn.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wmmintrin.h>

#define BLOCK 16
/* Several rounds of the widest main loop, and a tail. */
#define MAX_LEN 1296

/* The kernel's struct crypto_aes_ctx, and room for what GCM derives from it. */
static struct __attribute__((aligned(64))) {
	__m128i forward[15], backward[15];
	uint32_t len;
	uint8_t derived[1024];
} key;

static uint8_t shared[MAX_LEN], planted[MAX_LEN], plain[MAX_LEN], cipher[MAX_LEN], result[MAX_LEN], again[MAX_LEN];
static bool was_stored[MAX_LEN], is_gcm;
static bool reads_twice, reads_back, leaks, is_wrong;
static int len;
static void *encrypt_code, *decrypt_code;

static uint64_t scramble(uint64_t word)
{
	word = (word ^ word >> 31) * 0xd6e8feb86659fd93;
	return word ^ word >> 32;
}

/* The second half of each block follows from the first, so a mix of two moments shows. */
static void rewrite(void)
{
	static uint64_t count;

	for (int at = 0; at < len; at += BLOCK) {
		uint64_t first = scramble(++count), block[] = { first, scramble(first) };

		memcpy(shared + at, block, BLOCK);
	}
}

static bool is_of_one_moment(const uint8_t *bytes)
{
	uint64_t block[2];

	memcpy(block, bytes, BLOCK);
	return block[1] == scramble(block[0]);
}

/* A partial block is stored in overlapping pieces, which show zeroes or its bytes out of place. */
static bool is_part_of_tail(int at)
{
	int tail = len - len % BLOCK;

	return at >= tail && (!shared[at] || memchr(cipher + tail, shared[at], len - tail));
}

static void inspect_and_rewrite(void)
{
	if (memcmp(shared, planted, len))
		for (int at = 0; at < len; at++) {
			was_stored[at] |= shared[at] == cipher[at];
			leaks |= shared[at] != cipher[at] && shared[at] != planted[at] && !is_part_of_tail(at);
		}
	rewrite();
	for (int at = 0; at < len; at++)
		planted[at] = shared[at] ^= shared[at] == cipher[at];
}

static void (*volatile host)(void);

static void on_step(int signal __attribute__((unused)))
{
	host();
}

static void on_unknown_instruction(int signal __attribute__((unused)))
{
	static const char verdict[] = "not run: this CPU lacks its instructions\n";

	_exit(write(STDOUT_FILENO, verdict, sizeof(verdict) - 1) < 0);
}

static __attribute__((noinline)) void toggle_trap_flag(void)
{
	asm volatile("pushfq; btcq $8, (%%rsp); popfq" ::: "memory", "cc");
}

/* Returns GCM's hash, or XTS's next tweak. With a `watcher`, it goes step by step. */
static __uint128_t run(void *code, const uint8_t *from, uint8_t *to, void (*watcher)(void))
{
	uint32_t counter[] = { 2, 0x0badcafe, 1, 0 };
	__uint128_t state = is_gcm ? 0 : 0x1234567;

	host = watcher;
	if (watcher)
		toggle_trap_flag();
	if (is_gcm)
		((void (*)(void *, void *, void *, const void *, void *, int))code)(&key, counter, &state, from, to, len);
	else
		((void (*)(void *, const void *, void *, int, void *))code)(&key, from, to, len, &state);
	if (watcher)
		toggle_trap_flag();
	return state;
}

static void try_length(void)
{
	__uint128_t state;

	for (int at = 0; at < len; at++)
		plain[at] = random();
	state = run(encrypt_code, plain, cipher, NULL);
	is_wrong |= run(decrypt_code, cipher, result, NULL) != state || memcmp(plain, result, len);

	for (int at = 0; at < len; at++) {
		planted[at] = shared[at] = ~cipher[at];
		was_stored[at] = false;
	}
	reads_back |= run(encrypt_code, plain, shared, inspect_and_rewrite) != state || memchr(was_stored, false, len);

	/* Encrypting the result gives the ciphertext that it came from. */
	rewrite();
	state = run(decrypt_code, shared, result, rewrite);
	reads_twice |= run(encrypt_code, result, again, NULL) != state;
	for (int at = 0; !is_gcm && at < len; at += BLOCK)
		reads_twice |= !is_of_one_moment(again + at);
}

/* Any round keys will do, if the two directions agree. */
static void make_key(int key_len)
{
	int rounds = 6 + key_len / 4;

	key.len = key_len;
	for (int round = 0; round <= rounds; round++) {
		__m128i word = _mm_set_epi32(random(), random(), random(), random());

		key.forward[round] = word;
		key.backward[rounds - round] = round % rounds ? _mm_aesimc_si128(word) : word;
	}
}

/* For aes_gcm_enc_update and generic-gcm-aesni-avx-once, that is aes_gcm_enc_update_aesni_avx. */
static void *find(void *library, const char *stem, const char *driver)
{
	char name[200], *end;

	snprintf(name, sizeof(name), "%s%s", stem, strchr(strchr(driver, '-') + 1, '-'));
	if ((end = strstr(name, "-once")))
		*end = 0;
	while ((end = strchr(name, '-')))
		*end = '_';
	return dlsym(library, name);
}

int main(int count, char **arguments)
{
	void *library = count == 3 ? dlopen(arguments[1], RTLD_NOW) : NULL;
	const char *driver = library ? arguments[2] : "";

	is_gcm = !strncmp(driver, "generic-gcm-", 12);
	if (!is_gcm && strncmp(driver, "xts-aes-", 8)) {
		fprintf(stderr, "steps: %s\n", dlerror() ?: "this takes a library, and a GCM or XTS driver in it");
		return 1;
	}
	encrypt_code = find(library, is_gcm ? "aes_gcm_enc_update" : "aes_xts_encrypt", driver);
	decrypt_code = find(library, is_gcm ? "aes_gcm_dec_update" : "aes_xts_decrypt", driver);
	if (!encrypt_code)
		return puts("absent") < 0;
	signal(SIGTRAP, on_step);
	signal(SIGILL, on_unknown_instruction);

	for (int key_len = 16; key_len <= 32; key_len += 8) {
		make_key(key_len);
		if (is_gcm)
			((void (*)(void *))find(library, "aes_gcm_precompute", driver))(&key);
		/* Each length of partial block, and then a stride that meets all of them again. dm-crypt has none. */
		for (len = is_gcm ? 1 : BLOCK; len <= MAX_LEN; len += is_gcm ? (len < 18 ? 1 : 71) : (len < 288 ? BLOCK : 112))
			try_length();
	}
	printf("%s%s%s%s%s\n", reads_twice || reads_back || leaks || is_wrong ? "unsafe:" : "safe",
	       reads_twice ? " reads its source twice;" : "", reads_back ? " reads its destination;" : "",
	       leaks ? " stores more than ciphertext;" : "", is_wrong ? " cannot decrypt its own output;" : "");
	return 0;
}
