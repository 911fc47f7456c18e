/* Calls a compiled program under an emulator. The file holds the fixed block, then each array
   with the word that is to point at it, and is rewritten with their contents after the call. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int64_t run(int64_t *block);
static int64_t never_interrupt(void) { return 1 << 20; }

int main(int argc, char **argv) {
  FILE *file = fopen(argv[1], "r+b");
  int64_t count, words[256], sizes[256];
  void *parts[256];
  fread(&count, 8, 1, file);
  for (int i = 0; i < count; i++) {
    fread(&words[i], 8, 1, file);
    fread(&sizes[i], 8, 1, file);
  }
  long contents = ftell(file);
  for (int i = 0; i < count; i++) {
    parts[i] = aligned_alloc(64, (sizes[i] + 64) / 64 * 64);
    fread(parts[i], 1, sizes[i], file);
    if (i > 0) ((void **)parts[0])[words[i]] = parts[i];
  }
  ((void **)parts[0])[atoi(argv[2])] = never_interrupt;
  int64_t status = run(parts[0]);
  fseek(file, contents, SEEK_SET);
  for (int i = 0; i < count; i++) fwrite(parts[i], 1, sizes[i], file);
  fclose(file);
  printf("%ld\n", (long)status);
  return 0;
}
