// A stand-in for NVBench: the same flags and result files, with times from a formula and no GPU.
//
// A benchmark defines `seconds` and includes this file. It has the axes T{ct} and Elements{io}[pow2], and with
// TWO_SUBBENCHES a second NVBench benchmark, "extra". Each run appends a line to the file $STANDIN_LOG.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define TEXT_(x) #x
#define TEXT(x) TEXT_(x)
#define IS(a, b) (strcmp(a, b) == 0)
#define SKIP (-1.0)
#define CUDA_ERROR (-2.0)  // it sticks: the states that follow fail too

static double seconds(const char *bench, const char *type, int exponent);

#ifdef TWO_SUBBENCHES
static const char *benches[] = {"base", "extra"};
#else
static const char *benches[] = {"base"};
#endif
enum { BENCHES = sizeof benches / sizeof *benches, MOST = 64 };

struct request {
  const char *bench, *type;
  int exponent, samples;
};

static void refuse(const char *what) {
  fprintf(stderr, "\nNVBench encountered an error:\n\nUnrecognized command-line argument: `%s`.\n", what);
  exit(1);
}

static int holds(const char *type) {
#ifdef TUNE_T
  return IS(type, IS(TEXT(TUNE_T), "int8_t") ? "I8" : IS(TEXT(TUNE_T), "int32_t") ? "I32" : "");
#else
  return IS(type, "I8") || IS(type, "I32");
#endif
}

static void list_benches(void) {
  printf("{\"benchmarks\": [");
  for (int b = 0; b < BENCHES; b++) {
    printf("%s{\"name\": \"%s\", \"index\": %d, \"axes\": [", b ? "," : "", benches[b], b);
    printf("{\"name\": \"T{ct}\", \"type\": \"type\", \"flags\": \"\", \"values\": ["
           "{\"input_string\": \"I8\", \"description\": \"int8_t\"},"
           "{\"input_string\": \"I32\", \"description\": \"int32_t\"}]},"
           "{\"name\": \"Elements{io}\", \"type\": \"int64\", \"flags\": \"pow2\", \"values\": [");
    for (int e = 16; e <= 28; e += 4)
      printf("%s{\"input_string\": \"%d\", \"description\": \"2^%d = %d\", \"value\": %d}", e > 16 ? "," : "", e, e,
             1 << e, 1 << e);
    printf("]}]}");
  }
  printf("]}\n");
}

// Returns a number that no other run gets, so that a test can tell the runs apart by their times.
static long log_run(const struct request *requests, int count) {
  FILE *log = getenv("STANDIN_LOG") ? fopen(getenv("STANDIN_LOG"), "a") : NULL;
  if (!log) return 0;
  long place = ftell(log) / 8;
#if TUNE_BASE
  fprintf(log, "base   ");
#else
  fprintf(log, "items=%d", TUNE_ITEMS);
#endif
  for (int r = 0; r < count; r++) fprintf(log, " %d", requests[r].exponent);
  fprintf(log, "\n");
  fclose(log);
  return place;
}

static void write_state(FILE *out, const char *file, int index, struct request request, double time) {
  fprintf(out, "{\"device\": 0, \"axis_values\": [{\"name\": \"T{ct}\", \"type\": \"string\", \"value\": \"%s\"},"
          "{\"name\": \"Elements{io}\", \"type\": \"int64\", \"value\": \"%ld\"}], ",
          request.type, 1L << request.exponent);
  if (time < 0) {
    fprintf(out, "\"summaries\": null, \"is_skipped\": true, \"skip_reason\": \"%s\"}",
            time == SKIP ? "Too large." : "Unexpected error: cudaErrorIllegalAddress");
    return;
  }
  char path[256];
  snprintf(path, sizeof path, "%s-bin", file);
  mkdir(path, 0700);
  snprintf(path, sizeof path, "%s-bin/%d.bin", file, index);
  FILE *samples = fopen(path, "wb");
  for (int s = 0; s < request.samples; s++) {
    float sample = (float)(s == 2 ? 9 * time : time);  // an outlier, which a mean would show
    fwrite(&sample, sizeof sample, 1, samples);
  }
  fclose(samples);
  fprintf(out, "\"is_skipped\": false, \"summaries\": [{\"tag\": \"nv/cold/sample_size\"},"
          "{\"tag\": \"nv/json/bin:nv/cold/sample_times\", \"data\": ["
          "{\"name\": \"filename\", \"type\": \"string\", \"value\": \"%s\"},"
          "{\"name\": \"size\", \"type\": \"int64\", \"value\": \"%d\"}]}]}", path, request.samples);
}

static void run(const char *file, const struct request *requests, int count) {
  double drift = 1 + 3e-7 * log_run(requests, count), time = 0;
  FILE *out = fopen(file, "w");
  fprintf(out, "{\"benchmarks\": [");
  for (int r = 0; r < count; r++) {
    if (time != CUDA_ERROR) time = seconds(requests[r].bench, requests[r].type, requests[r].exponent);
    fprintf(out, "%s{\"name\": \"%s\", \"states\": [", r ? "," : "", requests[r].bench);
    write_state(out, file, r, requests[r], time < 0 ? time : time * drift);
    fprintf(out, "]}");
  }
  fprintf(out, "]}\n");
  fclose(out);
}

int main(int argc, char **argv) {
  struct request requests[MOST], all = {0, "", 16, 10}, *now = &all;
  const char *file = "/dev/null";
  int count = 0;
  for (char **arg = argv + 1; *arg; arg++) {
    if (IS(*arg, "--jsonlist-benches")) return list_benches(), 0;
    if (IS(*arg, "--jsonlist-devices"))
      return puts("{\"devices\": [{\"id\": 0, \"name\": \"Stand-in GPU\", \"sm_version\": 860}]}"), 0;
    const int old = !!getenv("STANDIN_OLD");
    if (IS(*arg, "--help")) return puts(old ? "stdrel" : "--no-batch stdrel sample-count"), 0;
    if (IS(*arg, "-q") || (IS(*arg, "--no-batch") && !old)) continue;
    const char *flag = *arg, *value = *++arg;
    if (old && IS(value, "sample-count")) refuse(value);
    if (IS(flag, "--jsonbin")) {
      file = value;
    } else if (IS(flag, "-b") && count < MOST) {
      now = &requests[count++], *now = all, now->bench = value;
    } else if (IS(flag, "--min-samples")) {
      now->samples = atoi(value);
    } else if (IS(flag, "-a")) {
      if (strncmp(value, "T{ct}=", 6) == 0 && holds(value + 6)) now->type = value + 6;
      else if (sscanf(value, "Elements{io}[pow2]=%d", &now->exponent) != 1) refuse(value);
    } else if (!strstr(" -d --stopping-criterion --target-samples --min-time --max-noise --timeout ", flag)) {
      refuse(flag);
    }
  }
  run(file, requests, count);
  return 0;
}
