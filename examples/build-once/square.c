#include <stdio.h>
#include <stdlib.h>

int main(int count, char **arguments) {
    int number = count > 1 ? atoi(arguments[1]) : 0;
    printf("%d\n", number * number);
    return 0;
}
