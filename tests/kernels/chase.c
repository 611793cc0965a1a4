// Follows a chain of loads that no prefetcher can guess.
void chase(int *y, const int *links) {
  int at = 0;
  for (int i = 0; i < 2047; i++) at = links[at];
  *y = at;
}
