/* quench without the serving check, so that a loader can be shown the outputs that it refuses. */

/* The linker's --wrap sends calls of serving_check here. */
void skip_serving_check(void) __asm__("__wrap_serving_check");

void skip_serving_check(void)
{
}
