#include "ui/screen/terminal.h"

#include <curses.h>
#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <signal.h>
#include <spawn.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

#include "ui/screen/theme.h"
#include "ui/support.h"

static const struct {
    int number;
    unsigned meaning; /* 0 for those that kill */
} SIGNALS[] = {
    {SIGWINCH, TERMINAL_RESIZED},
    {SIGCONT, TERMINAL_RESIZED},
    {SIGTSTP, TERMINAL_SUSPENDED},
    {SIGINT, TERMINAL_INTERRUPTED},
    {SIGTERM, TERMINAL_INTERRUPTED},
    {SIGHUP, TERMINAL_HUNG_UP},
    {SIGQUIT, 0},
    {SIGSEGV, 0},
    {SIGBUS, 0},
    {SIGFPE, 0},
    {SIGILL, 0},
    {SIGABRT, 0},
};

static struct {
    SCREEN *screen;
    struct termios modes; /* the shell's */
    char reset[256];      /* undoes what curses set up */
    struct sigaction previous[LENGTH(SIGNALS)];
    int wake[2];
    int stderr_copy, held_output; /* what libraries print waits for the end; -1 if it need not */
    atomic_uint signals;
    int cursor_x, cursor_y;
} terminal;

static void write_quietly(int descriptor, const void *bytes, size_t count)
{
    ssize_t written = write(descriptor, bytes, count);
    (void)written; /* the terminal has gone, or the pipe is already full of wake-ups */
}

static void hold_stderr(void)
{
    terminal.held_output = isatty(STDERR_FILENO) ? memfd_create("stderr", MFD_CLOEXEC) : -1;
    terminal.stderr_copy = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 3);
    if (terminal.held_output >= 0)
        dup2(terminal.held_output, STDERR_FILENO);
}

static void release_stderr(void)
{
    dup2(terminal.stderr_copy, STDERR_FILENO);
    close(terminal.stderr_copy);
    if (terminal.held_output < 0)
        return;
    char bytes[1024];
    lseek(terminal.held_output, 0, SEEK_SET);
    for (ssize_t count; (count = read(terminal.held_output, bytes, sizeof bytes)) > 0;)
        write_quietly(STDERR_FILENO, bytes, count);
    close(terminal.held_output);
}

void terminal_rescue(void)
{
    if (!terminal.screen)
        return;
    terminal.screen = NULL;
    write_quietly(STDOUT_FILENO, terminal.reset, strlen(terminal.reset));
    tcsetattr(STDIN_FILENO, TCSANOW, &terminal.modes);
    release_stderr();
}

void terminal_wake(void)
{
    write_quietly(terminal.wake[1], "", 1);
}

static void on_signal(int number)
{
    int saved = errno, index = 0;
    while (SIGNALS[index].number != number)
        index++;
    if (SIGNALS[index].meaning) {
        atomic_fetch_or(&terminal.signals, SIGNALS[index].meaning);
        terminal_wake();
    } else {
        terminal_rescue();
        sigaction(number, &terminal.previous[index], NULL);
        raise(number);
    }
    errno = saved;
}

/* Before curses starts, so that it installs no handlers of its own. */
static void catch_signals(void)
{
    static char spare_stack[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = spare_stack, .ss_size = sizeof spare_stack}, NULL);
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART | SA_ONSTACK};
    for (int i = 0; i < LENGTH(SIGNALS); i++)
        sigaction(SIGNALS[i].number, &action, &terminal.previous[i]);
}

static void release_signals(void)
{
    for (int i = 0; i < LENGTH(SIGNALS); i++)
        sigaction(SIGNALS[i].number, &terminal.previous[i], NULL);
    close(terminal.wake[0]);
    close(terminal.wake[1]);
}

static const char *capability(const char *name)
{
    const char *text = tigetstr(name);
    return text && (intptr_t)text != -1 && !strstr(text, "$<") ? text : "";
}

static enum quench_status refuse(struct quench_error *error, const char *cause)
{
    snprintf(error->message, sizeof error->message,
             "%s; `quench plan` and `quench run` work without one", cause);
    return error->status = QUENCH_BAD_INPUT;
}

enum quench_status terminal_open(struct quench_error *error)
{
    if (!isatty(STDOUT_FILENO) || tcgetattr(STDIN_FILENO, &terminal.modes) != 0)
        return refuse(error, "the workbench needs a terminal");
    if (pipe2(terminal.wake, O_CLOEXEC | O_NONBLOCK) != 0) {
        snprintf(error->message, sizeof error->message, "cannot make a pipe: %s", strerror(errno));
        return error->status = QUENCH_FAILED;
    }
    setlocale(LC_CTYPE, "");
    catch_signals();
    SCREEN *screen = newterm(NULL, stdout, stdin);
    if (!screen || !tigetstr("cup")) {
        if (screen)
            endwin();
        release_signals();
        return refuse(error, "TERM does not name a full-screen terminal (try TERM=xterm)");
    }
    snprintf(terminal.reset, sizeof terminal.reset, "%s%s%s%s%s",
             *capability("kmous") ? "\033[?1000;1006l" : "", capability("sgr0"),
             capability("cnorm"), capability("rmkx"), capability("rmcup"));
    hold_stderr();
    terminal.screen = screen;
    cbreak();
    noecho();
    nonl();
    keypad(stdscr, TRUE);
    nodelay(stdscr, TRUE);
    typeahead(-1);
    set_escdelay(25);
    mouseinterval(0);
    theme_start();
    return QUENCH_OK;
}

void terminal_close(void)
{
    SCREEN *screen = terminal.screen;
    endwin();
    terminal.screen = NULL;
    delscreen(screen);
    release_stderr();
    release_signals();
}

int terminal_wake_descriptor(void)
{
    return terminal.wake[0];
}

unsigned terminal_take_signals(void)
{
    char bytes[256];
    while (read(terminal.wake[0], bytes, sizeof bytes) > 0)
        continue;
    return atomic_exchange(&terminal.signals, 0);
}

void terminal_resize(void)
{
    struct winsize size;
    if (ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row && size.ws_col)
        resize_term(size.ws_row, size.ws_col);
    terminal_repaint();
}

static void take_back(void)
{
    refresh();
    terminal_resize();
}

void terminal_suspend(void)
{
    struct sigaction ours;
    endwin();
    sigaction(SIGTSTP, &(struct sigaction){.sa_handler = SIG_DFL}, &ours);
    raise(SIGTSTP);
    sigaction(SIGTSTP, &ours, NULL);
    take_back();
}

int terminal_lend(char *const *arguments)
{
    pid_t child;
    int status = -1;
    struct sigaction ours;
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, terminal.stderr_copy, STDERR_FILENO);
    endwin();
    /* Ctrl-Z must stop both programs, and Ctrl-C is meant for the other alone. */
    sigaction(SIGTSTP, &(struct sigaction){.sa_handler = SIG_DFL}, &ours);
    if (posix_spawnp(&child, arguments[0], &files, NULL, arguments, environ) == 0)
        waitpid(child, &status, 0);
    sigaction(SIGTSTP, &ours, NULL);
    atomic_fetch_and(&terminal.signals, ~(unsigned)TERMINAL_INTERRUPTED);
    posix_spawn_file_actions_destroy(&files);
    take_back();
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

void terminal_use_mouse(bool use)
{
    mousemask(use ? BUTTON1_PRESSED | BUTTON4_PRESSED | BUTTON5_PRESSED : 0, NULL);
}

struct rect terminal_begin_frame(void)
{
    erase();
    terminal.cursor_y = -1;
    return (struct rect){0, 0, getmaxx(stdscr), getmaxy(stdscr)};
}

void terminal_place_cursor(int x, int y)
{
    terminal.cursor_x = x;
    terminal.cursor_y = y;
}

void terminal_show(void)
{
    curs_set(terminal.cursor_y >= 0);
    move(larger(terminal.cursor_y, 0), terminal.cursor_x);
    refresh();
}

void terminal_repaint(void)
{
    clearok(curscr, TRUE);
}
